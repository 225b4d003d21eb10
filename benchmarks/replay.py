"""Replay steps: a draw, and the new states pushed back. Sets of cells are also joined with batch columns."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Pass, compare
from feedline import Ragged
from feedline.callbacks import ReplayBuffer

BATCH_SIZE, STEPS = 32, 50
ALPHA, BETA = 0.6, 0.4

Resize = Callable[[list[int]], list[int]] | None


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    shapes = _shapes(1024, 500, 3000)

    def check(name: str, batch: Any) -> None:
        states, targets, counts = batch
        known = {(len(state), int(state.sum()), int(target.sum())) for state, target in shapes}
        for number in range(BATCH_SIZE):
            state, target = (rows[rows[:, 0] == number, 1:] for rows in (states, targets))
            if (counts[number], int(state.sum()), int(target.sum())) not in known:
                raise AssertionError(f"{name} drew an entry that was never stored")

    options: dict[str, Any] = {"count": lambda batch: len(batch[2]), "unit": "entries"}
    compare(
        f"1,024 states of 500 to 3,000 cells with targets; draws of {BATCH_SIZE}; one thread",
        {
            "Feedline": partial(_feedline, shapes),
            "torchrl's ListStorage": partial(_torchrl, shapes),
            "A Python list": partial(_list, shapes),
        },
        check=check,
        **options,
    )
    compare(
        "The same, with states that change their size at every step",
        {
            "Feedline": partial(_feedline, shapes, _resized),
            "torchrl's ListStorage": partial(_torchrl, shapes, _resized),
        },
        check=_check_counts,
        **options,
    )
    _dense_states()
    _capacities()


def _check_counts(name: str, batch: Any) -> None:
    if batch[0][:, 0].bincount().tolist() != batch[2]:
        raise AssertionError(f"{name} numbered its rows wrongly")


def _resized(counts: list[int]) -> list[int]:
    """The same rows, dealt out anew."""
    return counts[1:] + counts[:1]


def _dense_states() -> None:
    def check(name: str, batch: Any) -> None:
        index, state, weight = batch
        if not (state[:, 0] == index).all() or not 0 < weight.min() <= weight.max() <= 1:
            raise AssertionError(f"{name} drew an entry that was never stored, or gave a wrong weight")

    for size, width, batch_size in ((100_000, 64, 256), (10_000, 3 * 32 * 32, 64)):
        options = size, width, batch_size
        compare(
            f"{size:,} prioritised states of {width:,} floats; draws of {batch_size}; one thread",
            {
                "Feedline": partial(_feedline_dense, *options, prioritized=True),
                "torchrl's PrioritizedReplayBuffer": partial(_torchrl_dense, *options),
            },
            count=lambda batch: len(batch[0]),
            check=check,
            unit="entries",
        )


def _capacities() -> None:
    def check(name: str, batch: Any) -> None:
        if not (batch[1][:, 0] == batch[0]).all():
            raise AssertionError(f"{name} drew an entry that was never stored")

    sizes, options = (1_000_000, 1_000), {"count": lambda batch: len(batch[2]), "unit": "entries"}
    for kind, prioritized in (("uniform", False), ("prioritised", True)):
        contenders = {f"Capacity {n:,}": partial(_feedline_dense, n, 64, BATCH_SIZE, prioritized) for n in sizes}
        compare(f"States of 64 floats; {kind} draws of {BATCH_SIZE}", contenders, check=check, **options)
    shapes = _shapes(1_000, 25, 75)
    contenders = {f"Capacity {n:,}": partial(_feedline, shapes * (n // 1_000), _resized) for n in sizes}
    compare("States of 25 to 75 cells that change their size", contenders, check=_check_counts, **options)


def _dense_batches(width: int) -> Iterator[dict[str, torch.Tensor]]:
    for start in itertools.count(0, 1000):
        index = torch.arange(start, start + 1000)
        yield {"index": index, "state": index[:, None].float().repeat(1, width)}


def _feedline_dense(size: int, width: int, batch_size: int, prioritized: bool) -> Pass:
    pool = ReplayBuffer(size, prioritized=prioritized, alpha=ALPHA if prioritized else 1).pool
    stream = _dense_batches(width)

    def step() -> Any:
        pool.top_up(stream, 1)
        batch = pool.draw(batch_size, seed=0, beta=BETA)
        priority = {"priority": torch.rand(batch_size) + 0.1} if prioritized else {}
        pool.push({"replay": {"state": batch["state"], **priority}})
        return batch["index"], batch["state"], batch["weight" if prioritized else "phase"]

    return _repeated(step)


def _torchrl_dense(size: int, width: int, batch_size: int) -> Pass:
    """Only the states are written back, and straight into the storage, which is its quickest way."""
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    storage = LazyTensorStorage(size)
    buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage, batch_size=batch_size)
    for batch in itertools.islice(_dense_batches(width), size // 1000):
        buffer.extend(TensorDict(batch, batch_size=[1000]))
    states = storage[:]["state"]

    def step() -> Any:
        batch, info = buffer.sample(return_info=True)
        states[info["index"]] = batch["state"]
        buffer.update_priority(info["index"], torch.rand(batch_size) + 0.1)
        return batch["index"], batch["state"], info["priority_weight"]

    return _repeated(step)


def _shapes(count: int, least: int, most: int) -> list[list[torch.Tensor]]:
    torch.manual_seed(0)
    sizes = torch.randint(least, most + 1, (count, 2)).tolist()
    return [[torch.randint(-32, 32, (size, 3), dtype=torch.int32) for size in pair] for pair in sizes]


def _repeated(step: Callable[[], Any]) -> Pass:
    return lambda: (step() for _ in range(STEPS))


def _feedline(shapes: list[Any], resize: Resize = None) -> Pass:
    """The callback's own pool, without the Trainer that none of the peers has either."""

    def fresh() -> Iterator[dict[str, Any]]:
        for start in itertools.count(0, BATCH_SIZE):
            states, targets = zip(*shapes[start : start + BATCH_SIZE], strict=True)
            index = torch.arange(start, start + len(states))
            yield {"index": index, "state": Ragged.from_sets(states), "target": Ragged.from_sets(targets)}

    pool, stream = ReplayBuffer(len(shapes), mean_size=3000, max_size=20_000).pool, fresh()

    def step() -> Any:
        pool.top_up(stream, 1)
        batch = pool.draw(BATCH_SIZE, seed=0)
        states, targets = batch["state"].with_batch_column(), batch["target"].with_batch_column()
        counts = batch["state"].counts
        new_counts = torch.tensor(resize(counts.tolist())) if resize else counts
        pool.push({"replay": {"state": Ragged(states[:, 1:], new_counts)}})
        return states, targets, counts.tolist()

    return _repeated(step)


def _transition(entries: list[dict[str, Any]], resize: Resize = None) -> tuple[Any, list[dict[str, Any]]]:
    def joined(key: str) -> torch.Tensor:
        rows = torch.cat([entry[key] for entry in entries])
        numbers = torch.arange(len(entries), dtype=torch.int32).repeat_interleave(
            torch.tensor([len(e[key]) for e in entries])
        )
        return torch.cat([numbers[:, None], rows], 1)

    states, counts = joined("state"), [len(entry["state"]) for entry in entries]
    pieces = states[:, 1:].split(resize(counts) if resize else counts)
    successors = [
        entry | {"state": piece.clone(), "phase": entry["phase"] + 1}
        for entry, piece in zip(entries, pieces, strict=True)
    ]
    return (states, joined("target"), counts), successors


def _entries(shapes: list[Any]) -> list[dict[str, Any]]:
    return [
        {"index": index, "state": state, "target": target, "phase": 0} for index, (state, target) in enumerate(shapes)
    ]


def _torchrl(shapes: list[Any], resize: Resize = None) -> Pass:
    from torchrl.data import ListStorage, ReplayBuffer, SamplerWithoutReplacement

    storage = ListStorage(len(shapes))
    buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=BATCH_SIZE, collate_fn=list)
    buffer.extend(_entries(shapes))

    def step() -> Any:
        entries, info = buffer.sample(return_info=True)
        batch, successors = _transition(entries, resize)
        storage.set(info["index"].tolist(), successors)
        return batch

    return _repeated(step)


def _list(shapes: list[Any]) -> Pass:
    stored = _entries(shapes)

    def step() -> Any:
        batch, successors = _transition([stored.pop(random.randrange(len(stored))) for _ in range(BATCH_SIZE)])
        stored.extend(successors)
        return batch

    return _repeated(step)
