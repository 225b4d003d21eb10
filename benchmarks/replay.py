"""A replay step: draw, join states and targets with batch columns, split new states, and push them back."""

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
    shapes = _shapes(100_000, 50, 50)
    compare(
        "States of 50 cells",
        {f"Feedline at capacity {size:,}": partial(_feedline, shapes[:size]) for size in (100_000, 1_000)},
        check=check,
        **options,
    )


def _shapes(count: int, least: int, most: int) -> list[list[torch.Tensor]]:
    torch.manual_seed(0)
    sizes = torch.randint(least, most + 1, (count, 2)).tolist()
    return [[torch.randint(-32, 32, (size, 3), dtype=torch.int32) for size in pair] for pair in sizes]


def _repeated(step: Callable[[], Any]) -> Pass:
    return lambda: (step() for _ in range(STEPS))


def _feedline(shapes: list[Any]) -> Pass:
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
        pool.push({"replay": {"state": Ragged(states[:, 1:], batch["state"].counts)}})
        return states, targets, batch["state"].counts.tolist()

    return _repeated(step)


def _transition(entries: list[dict[str, Any]]) -> tuple[Any, list[dict[str, Any]]]:
    def joined(key: str) -> torch.Tensor:
        rows = torch.cat([entry[key] for entry in entries])
        numbers = torch.arange(len(entries), dtype=torch.int32).repeat_interleave(
            torch.tensor([len(e[key]) for e in entries])
        )
        return torch.cat([numbers[:, None], rows], 1)

    states, counts = joined("state"), [len(entry["state"]) for entry in entries]
    pieces = states[:, 1:].split(counts)
    successors = [
        entry | {"state": piece.clone(), "phase": entry["phase"] + 1}
        for entry, piece in zip(entries, pieces, strict=True)
    ]
    return (states, joined("target"), counts), successors


def _entries(shapes: list[Any]) -> list[dict[str, Any]]:
    return [
        {"index": index, "state": state, "target": target, "phase": 0} for index, (state, target) in enumerate(shapes)
    ]


def _torchrl(shapes: list[Any]) -> Pass:
    from torchrl.data import ListStorage, ReplayBuffer, SamplerWithoutReplacement

    storage = ListStorage(len(shapes))
    buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=BATCH_SIZE, collate_fn=list)
    buffer.extend(_entries(shapes))

    def step() -> Any:
        entries, info = buffer.sample(return_info=True)
        batch, successors = _transition(entries)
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
