"""Timing contenders in turn, so that a change in the machine's load reaches them all."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

ROUNDS, FIRST_EPOCH_ROUNDS = 5, 3
RECORDS = "FEEDLINE_BENCHMARK_RECORDS"
"""The environment variable that names a file, which gets each comparison as a line of JSON."""
LEAST_SECONDS = 0.5

Pass = Callable[[], Iterable[Any]]
"""A function that yields the batches of one pass."""


def compare(
    title: str,
    contenders: dict[str, Callable[[], Pass]],
    *,
    count: Callable[[Any], int],
    check: Callable[[str, Any], None],
    unit: str = "samples",
    pairs: Sequence[tuple[str, str]] = (),
    rounds: int = ROUNDS,
    forget: Callable[[], None] | None = None,
) -> None:
    """Print each contender's rate, and the first one's as a multiple of it.

    Args:
        contenders: Each prepares its data, untimed, and returns its pass.
        count: The samples in a batch.
        check: Raises unless a contender's batch shows that it did the work.
        pairs: Other contenders to compare with one another.
        forget: Removes what preparing has stored. With it, preparing and a first epoch are timed together too.
    """
    passes, missing = {}, []
    for name, prepare in contenders.items():
        try:
            passes[name] = prepare()
        except ImportError as error:
            missing.append([name, f"missing: no {error.name}", ""])
            continue
        for number, batch in enumerate(passes[name]()):  # also the warm-up
            if number == 1:
                check(name, batch)

    rates: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(rounds):
        for name, one_pass in passes.items():
            rates[name].append(_rate(one_pass, count))

    firsts: dict[str, list[float]] = {name: [] for name in passes if forget}
    passes.clear()
    for _ in range(FIRST_EPOCH_ROUNDS):
        for name in firsts:
            assert forget is not None
            forget()
            start = time.perf_counter()
            firsts[name].append(sum(map(count, contenders[name]()())) / (time.perf_counter() - start))

    ours, measures = next(iter(rates)), [rates, firsts] if forget else [rates]
    header = ["Contender", f"{unit.capitalize()} a second", f"{ours} is", "In the first epoch", f"{ours} is"]
    rows = [[name, *(cell for each in measures for cell in _cells(each, ours, name))] for name in rates]
    print_table(title, header[: 1 + 2 * len(measures)], rows + missing)
    for mine, other in pairs:
        if mine in rates and other in rates:
            print(f"\n{mine} is {_ratio(rates, mine, other)} {other}.", flush=True)
    path = os.environ.get(RECORDS)
    if path:
        with open(path, "a") as records:
            print(json.dumps({"title": title, "unit": unit, "rates": rates, "first_epoch": firsts}), file=records)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def _cells(rates: dict[str, list[float]], ours: str, name: str) -> list[str]:
    ratio = "" if name == ours else _ratio(rates, ours, name)
    return [f"{statistics.median(rates[name]):,.0f}", ratio]


def _ratio(rates: dict[str, list[float]], mine: str, other: str) -> str:
    return median_ratio(rates[mine], rates[other])


def median_ratio(mine: Sequence[float], other: Sequence[float]) -> str:
    """The median ratio of rates that were taken in the same rounds, with its range."""
    ratios = sorted(first / second for first, second in zip(mine, other, strict=True))
    return f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def _rate(one_pass: Pass, count: Callable[[Any], int]) -> float:
    samples, seconds, start = 0, 0.0, time.perf_counter()
    while seconds < LEAST_SECONDS:
        for batch in one_pass():
            samples += count(batch)
        seconds = time.perf_counter() - start
    return samples / seconds
