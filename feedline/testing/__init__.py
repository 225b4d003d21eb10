"""The promises of every Feedline DataModule, as tests to run on your own. Needs pytest."""

import pytest

pytest.register_assert_rewrite("feedline.testing.contract", "feedline.testing.processors")  # to show the values

from feedline.testing.contract import DataModuleContract  # noqa: E402
from feedline.testing.probe import plain  # noqa: E402

__all__ = ["DataModuleContract", "plain"]
