"""Ranks take their shares of one stream without a word, so before the first step they check that it is one."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed
from lightning.pytorch import Trainer

from feedline.errors import ConfigError, DataError
from feedline.sampling.ranks import from_all_ranks

_PATIENCE, SECOND_CHANCE = timedelta(minutes=5), timedelta(seconds=30)
_streams = count()


@contextmanager
def failing_together(trainer: Trainer) -> Iterator[None]:
    """A block that raises on every rank if it raises on one, so that the others do not wait for it."""
    try:
        yield
    except Exception as error:
        from_all_ranks(trainer, (isinstance(error, DataError), f"{type(error).__name__}: {error}"))
        error.add_note(f"This happened on rank {trainer.global_rank}.")
        raise
    for rank, failure in enumerate(from_all_ranks(trainer, None)):
        if failure:
            about_data, message = failure
            raise (DataError if about_data else ConfigError)(f"Rank {rank} failed in setup with {message}")


def check_ranks_agree(trainer: Trainer, own: Mapping[str, Any]) -> None:
    """All ranks must call this together, and all get the same error."""
    first, *others = from_all_ranks(trainer, own)
    for rank, other in enumerate(others, start=1):
        refusal = _differences(rank, other, first)
        if refusal:
            raise refusal


def _differences(rank: int, own: Mapping[str, Any], first: Mapping[str, Any]) -> ConfigError | None:
    names = [name for name in first if name in own and repr(own[name]) != repr(first[name])]  # NaN equals NaN
    if names:
        differences = "; ".join(f"{name} is {own[name]!r} there and {first[name]!r} on rank 0" for name in names)
        return ConfigError(
            f"Rank {rank} does not agree with rank 0: {differences}. Give every rank the same arguments, the same "
            "checkpoint and a whole copy of the data. Feedline takes each rank's share itself."
        )
    return None


def first_ranks_seed(own: Mapping[str, Any], *, may_follow: bool) -> int:
    """Rank 0's seed, in a loop of the user's own. Rank 0 may look at batches alone, so it posts and never waits.

    Args:
        may_follow: Whether this rank's seed may differ, as it is going to take rank 0's.
    """
    store, rank = torch.distributed.distributed_c10d._get_default_store(), torch.distributed.get_rank()
    posted, number = json.dumps(own, default=repr), next(_streams)
    if rank == 0:
        store.set(f"feedline/stream/{number}", posted)
        return own["seed"]
    compared = {name: value for name, value in json.loads(posted).items() if name != "seed" or not may_follow}
    refusal = None
    while True:
        key = f"feedline/stream/{number}"
        try:
            store.wait([key], SECOND_CHANCE if refusal else _PATIENCE)
        except torch.distributed.DistError:
            if refusal:
                raise refusal from None
            warnings.warn("Rank 0 has not begun to train, so its seed and data were not compared.", stacklevel=1)
            return own["seed"]
        first = json.loads(store.get(key))
        found = _differences(rank, compared, first)
        if not found:
            return first["seed"]
        refusal, number = found, next(_streams)  # that one may have been rank 0's alone
