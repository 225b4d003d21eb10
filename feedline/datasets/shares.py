"""Dealing samples out into parts of given shares, so that each part keeps the classes' proportions."""

import numpy as np

from feedline.draws import random_order
from feedline.kernels.jit import jit

_MOST_SWEEPS, _TRIALS_A_SWEEP = 12, 2_000_000


def deal_samples(classes: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    """Each sample's part. Every part has its share of every class, rounded up or down."""
    order = random_order(len(classes), seed)
    by_class = order[np.argsort(classes[order], kind="stable")]
    counts, numbers = np.bincount(classes), np.arange(len(shares), dtype=np.min_scalar_type(len(shares)))
    turns = random_order(len(counts), seed).astype(np.int64)
    parts = np.empty(len(classes), numbers.dtype)
    parts[by_class] = np.repeat(np.tile(numbers, len(counts)), _quotas(counts, np.array(shares), turns).ravel())
    return parts


def deal_groups(groups: np.ndarray, classes: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    """Each sample's part, with whole groups, of which each part gets at least one.

    Groups are dealt in random order, and then moved and swapped while that brings the shares closer. Dealing
    the largest first would be as close, but would leave a small part with only the smallest groups.
    """
    group_count, totals = int(groups.max()) + 1, np.bincount(classes)
    places = random_order(group_count, seed)[groups]
    cells, sizes = np.unique(places.astype(np.int64) * len(totals) + classes, return_counts=True)
    owners, cell_classes = np.divmod(cells, len(totals))
    table = owners.searchsorted(np.arange(group_count + 1)), cell_classes, sizes / totals[cell_classes]
    parts, excess = _deal_in_turn(*table, np.array(shares), len(totals))
    partners = min(group_count - 1, _TRIALS_A_SWEEP // len(cells))
    for _ in range(_MOST_SWEEPS):
        if not _improve(*table, parts, np.bincount(parts), excess, partners):
            break
    return parts.astype(np.min_scalar_type(len(shares)))[places]


def joined_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Numbers from 0 on, equal for samples that either grouping links."""
    return np.unique(_roots(first.astype(np.int64), second.astype(np.int64)), return_inverse=True)[1]


@jit
def _quotas(counts: np.ndarray, shares: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """[classes, parts]. What rounding owes a part is carried on to the next class, so the totals are right too."""
    quotas, owed = np.zeros((len(counts), len(shares)), np.int64), np.zeros(len(shares))
    for number in turns:
        spare = counts[number]
        for part in range(len(shares)):
            quotas[number, part] = int(counts[number] * shares[part] + 1e-9)
            owed[part] += counts[number] * shares[part] - quotas[number, part]
            spare -= quotas[number, part]
        for _ in range(spare):
            best = -1
            for part in range(len(shares)):
                if quotas[number, part] < counts[number] * shares[part] and (best < 0 or owed[part] > owed[best]):
                    best = part
            quotas[number, best] += 1
            owed[best] -= 1
    return quotas


# A group's cells are `starts[group]` to `starts[group + 1]`, each with a class and the group's share of that class.
# `excess` [parts, classes] is what each part holds beyond its share. The sum of its squares is to be small.


@jit
def _deal_in_turn(
    starts: np.ndarray, classes: np.ndarray, amounts: np.ndarray, shares: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    parts, excess = np.empty(len(starts) - 1, np.int64), np.zeros((len(shares), class_count))
    for group in range(len(parts)):
        best, least = 0, np.inf
        for part in range(len(shares)):
            cost = 0.0
            for cell in range(starts[group], starts[group + 1]):
                cost += amounts[cell] * excess[part, classes[cell]]
            if cost < least:
                best, least = part, cost
        parts[group] = group if group < len(shares) else best
        for cell in range(starts[group], starts[group + 1]):
            for part in range(len(shares)):
                excess[part, classes[cell]] += amounts[cell] * ((part == parts[group]) - shares[part])
    return parts, excess


@jit
def _shift(
    starts: np.ndarray, classes: np.ndarray, amounts: np.ndarray, excess: np.ndarray, group: int, old: int, new: int
) -> float:
    """Move a group's amounts between two parts, and return half the change in cost."""
    change = 0.0
    for cell in range(starts[group], starts[group + 1]):
        number, amount = classes[cell], amounts[cell]
        change += amount * (excess[new, number] - excess[old, number] + amount)
        excess[old, number] -= amount
        excess[new, number] += amount
    return change


@jit
def _improve(
    starts: np.ndarray,
    classes: np.ndarray,
    amounts: np.ndarray,
    parts: np.ndarray,
    sizes: np.ndarray,
    excess: np.ndarray,
    partners: int,
) -> bool:
    """Try each group in each other part, and in exchange for each of the `partners` groups after it."""
    improved = False
    for group in range(len(parts)):
        for trial in range(len(sizes) + partners):
            old, alone = parts[group], trial < len(sizes)
            other = (group + 1 + trial - len(sizes)) % len(parts)
            new = trial if alone else parts[other]
            if new == old or (alone and sizes[old] == 1):
                continue
            change = _shift(starts, classes, amounts, excess, group, old, new)
            change += 0 if alone else _shift(starts, classes, amounts, excess, other, new, old)
            if change < -1e-12:
                improved, parts[group] = True, new
                if alone:
                    sizes[old], sizes[new] = sizes[old] - 1, sizes[new] + 1
                else:
                    parts[other] = old
            else:
                _shift(starts, classes, amounts, excess, group, new, old)
                if not alone:
                    _shift(starts, classes, amounts, excess, other, old, new)
    return improved


@jit
def _roots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Union-find over the groups of `first`."""
    parents, met = np.arange(first.max() + 1), np.full(second.max() + 1, -1)
    for sample in range(len(first)):
        if met[second[sample]] < 0:
            met[second[sample]] = first[sample]
        parents[_root(parents, first[sample])] = _root(parents, met[second[sample]])
    return np.array([_root(parents, group) for group in first])


@jit
def _root(parents: np.ndarray, group: int) -> int:
    while parents[group] != group:
        parents[group] = parents[parents[group]]
        group = parents[group]
    return group
