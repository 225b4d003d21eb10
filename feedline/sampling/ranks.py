"""Which share of the data belongs to this process."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed
from lightning.pytorch import Trainer

from feedline.errors import ConfigError
from feedline.lightning_internals import collective_timeout

_host_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()


class Ranks(NamedTuple):
    """This process's rank, and how many there are."""

    rank: int = 0
    world_size: int = 1


def current_ranks(trainer: Trainer | None) -> Ranks:
    """The ranks of the running Trainer if there is one, and else those of `torch.distributed`."""
    if trainer is not None:
        sharding = trainer.distributed_sampler_kwargs
        return Ranks(sharding["rank"], sharding["num_replicas"]) if sharding else Ranks()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return Ranks()


def has_peers(trainer: Trainer) -> bool:
    """Whether there are other ranks that `torch.distributed` can reach."""
    return trainer.world_size > 1 and torch.distributed.is_initialized()


def from_all_ranks(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's picklable `value`, in rank order. All ranks must call this together, and no GPU is waited for."""
    if trainer.world_size == 1:
        return [value]
    values = [None] * trainer.world_size
    with torch.inference_mode(False):  # gloo writes from threads of its own, which are not in that mode
        torch.distributed.all_gather_object(values, value, group=host_group(trainer))
    return values


def largest_of_ranks(trainer: Trainer, number: int) -> int:
    """Like `max(from_all_ranks(...))`, and quick enough for every step."""
    if trainer.world_size == 1:
        return number
    largest = torch.tensor(number, device="cpu")
    torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, group=host_group(trainer))
    return int(largest)


def to_first_rank(trainer: Trainer, value: Any) -> list[Any]:
    """Like `from_all_ranks` for large values, but only rank 0 gets them all."""
    if trainer.world_size == 1:
        return [value]
    values = [None] * trainer.world_size if trainer.is_global_zero else None
    torch.distributed.gather_object(value, values, group=host_group(trainer))
    return values or [value]


def host_group(trainer: Trainer) -> Any:
    """A process group over gloo. All ranks must ask for it together the first time."""
    world = torch.distributed.group.WORLD
    if torch.distributed.get_backend() == "gloo":
        return world
    if world not in _host_groups:
        _host_groups[world] = torch.distributed.new_group(backend="gloo", timeout=collective_timeout(trainer))
    return _host_groups[world]


def check_each_rank_gets_one(split: str, size: int, ranks: Ranks) -> None:
    if size < ranks.world_size:
        raise ConfigError(
            f"'{split}' has {size} sample(s) for {ranks.world_size} ranks, and Lightning needs a batch on "
            "each. Use fewer devices or a larger split."
        )
