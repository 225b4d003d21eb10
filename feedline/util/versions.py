"""Everything that Feedline stores carries a version."""

from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError


def check_version(what: str, state: Mapping[str, Any], known: int) -> None:
    if state.get("version") != known:
        raise ConfigError(
            f"{what} has version {state.get('version')!r}, and this Feedline reads version {known}. Upgrade Feedline."
        )
