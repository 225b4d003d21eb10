"""The undocumented parts of how Lightning loads a checkpoint."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest.mock import patch

from lightning.pytorch import Trainer
from lightning.pytorch.core import saving

Checkpoint = dict[str, Any]


def checkpoint_before_setup(trainer: Trainer) -> Checkpoint | None:
    """The checkpoint that Lightning would load only after a DataModule's `setup`. It is read once.

    None without one, and under a sharded strategy, which reads a checkpoint straight into the model.
    """
    path, weights_only = _checkpoint_argument(trainer)
    if not path:
        return None
    connector: Any = trainer._checkpoint_connector
    type(connector).resume_start(connector, path, weights_only)

    def start_unless_read(later_path: Any = None, weights_only: bool | None = None) -> None:
        del connector.resume_start
        if later_path != path:  # setup has failed, and this is another run
            connector._loaded_checkpoint = {}
            connector.resume_start(later_path, weights_only)

    connector.resume_start = start_unless_read
    return connector._loaded_checkpoint


def checkpoint_again(trainer: Trainer) -> Checkpoint | None:
    """The run's checkpoint, read again from inside a loop, when Lightning has dropped it."""
    path, weights_only = _checkpoint_argument(trainer)
    return trainer.strategy.load_checkpoint(path, weights_only=weights_only) if path else None


def _checkpoint_argument(trainer: Trainer) -> tuple[Any, bool | None]:
    """The path and `weights_only` of the run that is calling. Only the call stack has them."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != "Trainer._run":
        frame = frame.f_back
    if frame is None or trainer.strategy.restore_checkpoint_after_setup:
        return None, None
    return frame.f_locals["ckpt_path"], frame.f_locals["weights_only"]


def loader_states(checkpoint: Checkpoint) -> list[Any]:
    """The states of the training loaders."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])


class Monitored(NamedTuple):
    """What a `ModelCheckpoint` with a monitor knew."""

    name: str
    mode: str
    scores: dict[str, float]
    """A checkpoint's score, by the path that each of its files was saved to."""


def monitored_scores(checkpoint: Checkpoint) -> list[Monitored]:
    """The scores of each callback that monitors one, in their order. Only the key of a state has its mode."""
    found = []
    for key, state in checkpoint.get("callbacks", {}).items():
        mode = re.search(r"'mode': '(min|max)'", str(key))
        if mode and state.get("monitor") and "best_k_models" in state:
            scores = {str(path): float(score) for path, score in state["best_k_models"].items()}
            found.append(Monitored(state["monitor"], mode[1], scores))
    return found


def after_loading(act: Callable[[Any, Checkpoint], object]) -> AbstractContextManager[Any]:
    """A block in which `load_from_checkpoint` calls `act` with what it has built and the whole checkpoint."""
    load = saving._load_state

    def load_and_act(cls: type, checkpoint: Checkpoint, **keywords: Any) -> Any:
        built = load(cls, checkpoint, **keywords)
        act(built, checkpoint)
        return built

    return patch.object(saving, "_load_state", load_and_act)


def supplying_arguments(supply: Callable[[Checkpoint], dict[str, Any]]) -> AbstractContextManager[Any]:
    """A block in which `load_from_checkpoint` also passes what `supply` makes of the whole checkpoint."""
    load = saving._load_state

    def load_with_more(cls: type, checkpoint: Checkpoint, **keywords: Any) -> Any:
        return load(cls, checkpoint, **supply(checkpoint) | keywords)

    return patch.object(saving, "_load_state", load_with_more)
