"""Naming metrics after their validation or test set."""

import re
from typing import Any

from lightning.pytorch import Trainer

from feedline.callbacks.reporting import publish_scalars
from feedline.callbacks.sets import named_loaders

_NUMBERED = re.compile(r"(.+)/dataloader_idx_(\d+)", re.DOTALL)
_TEST_WORD = re.compile(r"(?<![a-z])test", re.IGNORECASE)


def is_test_key(key: str, test_only_names: list[str]) -> bool:
    """Whether the key itself says that it is a test's, so that it cannot be taken for a validation's."""
    return bool(_TEST_WORD.search(key)) or any(key.endswith(f"/{name}") for name in test_only_names)


def named_metric(key: str, role: str, names: list[str]) -> str:
    """`<metric>/<name>` for Lightning's key, or the key itself where its set has no name."""
    if len(names) == 1:
        return key if names == [role] else f"{key}/{names[0]}"
    match = _NUMBERED.fullmatch(key)
    return f"{match[1]}/{names[int(match[2])]}" if match and int(match[2]) < len(names) else key


class MetricNamer:
    """Publishes what one of Lightning's evaluation loops logs a second time, named after the sets."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._earlier: dict[str, Any] = {}

    def start(self, trainer: Trainer) -> None:
        self._earlier = dict(trainer.callback_metrics)

    def finish(self, trainer: Trainer, loaders: Any) -> None:
        if trainer.sanity_checking:
            return
        names, metrics = list(named_loaders(trainer, self._role, loaders)), trainer.callback_metrics
        fresh = [key for key, value in metrics.items() if value is not self._earlier.get(key)]
        keys = {named: key for key in fresh if (named := named_metric(key, self._role, names)) != key}
        unlogged = [named for named, key in keys.items() if key not in trainer.logged_metrics]
        publish_scalars(trainer, {named: metrics[key] for named, key in keys.items()}, unlogged)
