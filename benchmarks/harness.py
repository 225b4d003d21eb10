"""Timing contenders in turn, so that a change in the machine's load reaches them all."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

ROUNDS = 7
LEAST_SECONDS = 0.5

Pass = Callable[[], Iterable[Any]]
"""Yields the batches of one pass."""


def compare(
    title: str,
    contenders: dict[str, Callable[[], Pass]],
    *,
    count: Callable[[Any], int],
    check: Callable[[str, Any], None],
    unit: str = "samples",
    pairs: Sequence[tuple[str, str]] = (),
    rounds: int = ROUNDS,
) -> None:
    """Print each contender's rate, and the first one's as a multiple of it.

    Args:
        contenders: Each prepares its data, untimed, and returns its pass.
        count: The samples in a batch.
        check: Raises unless a contender's batch shows that it did the work.
        pairs: Other contenders to compare with one another.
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

    def ratio(mine: str, other: str) -> str:
        ratios = sorted(first / second for first, second in zip(rates[mine], rates[other], strict=True))
        return f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"

    ours = next(iter(rates))
    rows = [[name, f"{statistics.median(own):,.0f}", ratio(ours, name) * (name != ours)] for name, own in rates.items()]
    print_table(title, ["Contender", f"{unit.capitalize()} a second", f"{ours} is"], rows + missing)
    for mine, other in pairs:
        if mine in rates and other in rates:
            print(f"\n{mine} is {ratio(mine, other)} {other}.", flush=True)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def _rate(one_pass: Pass, count: Callable[[Any], int]) -> float:
    samples, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < LEAST_SECONDS:
        for batch in one_pass():
            samples += count(batch)
    return samples / seconds
