"""Checkpoint state that differs between ranks."""

import warnings
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from feedline.sampling.ranks import from_all_ranks, has_peers, to_first_rank
from feedline.util.versions import check_version


def save_per_rank(trainer: Trainer, state: Any, version: int, *, large: bool = False) -> dict[str, Any]:
    """Every rank's state, as a checkpoint holds it.

    Only rank 0 writes the checkpoint, so it collects everyone's state.
    """
    # After an exception the other ranks may never arrive, and after a spawned run they are gone.
    alone = trainer.state.status == TrainerStatus.INTERRUPTED or not has_peers(trainer)
    gather = to_first_rank if large else from_all_ranks
    return {"version": version, "ranks": [state] if alone else gather(trainer, state)}


def load_per_rank(trainer: Trainer, saved: dict[str, Any], version: int, what: str) -> Any:
    """This rank's state, or None if the checkpoint is from another number of ranks."""
    check_version(f"The checkpoint's {what}", saved, version)
    if len(saved["ranks"]) == trainer.world_size:
        return saved["ranks"][trainer.global_rank]
    warnings.warn(
        f"The checkpoint holds the {what} of {len(saved['ranks'])} rank(s), and this run has {trainer.world_size}. "
        "It is not restored, so this run will differ from an unbroken one.",
        stacklevel=2,
    )
    return None
