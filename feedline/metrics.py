"""Scores for shape completion. A shape is an [N, D] tensor of points or cells, on any device."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import torch
from torch import Tensor

_PAIRS_AT_ONCE = 2**24


def chamfer_distance(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance from each point to the nearest of the other shape, summed over both ways."""
    return _squared_gaps(first, second).mean() + _squared_gaps(second, first).mean()


def minimum_matching_distance(references: Iterable[Tensor], completions: Iterable[Tensor]) -> Tensor:
    """MMD, for quality: the mean over references of the least chamfer distance to any completion of any input."""
    candidates = list(completions)
    distances = [torch.stack([chamfer_distance(shape, other) for other in candidates]).min() for shape in references]
    return torch.stack(distances).mean()


def total_mutual_difference(completions: Sequence[Tensor]) -> Tensor:
    """TMD, for the diversity of one input's k completions: 2 / (k - 1) times the chamfer distances of all pairs."""
    if len(completions) < 2:
        raise ValueError(f"TMD compares completions with each other, so it needs at least 2, not {len(completions)}.")
    total = torch.stack([chamfer_distance(*pair) for pair in combinations(completions, 2)]).sum()
    return 2 * total / (len(completions) - 1)


def unidirectional_hausdorff_distance(partial: Tensor, completions: Iterable[Tensor]) -> Tensor:
    """UHD, for fidelity: the largest distance from an input point to a completion, averaged over completions."""
    return torch.stack([_squared_gaps(partial, shape).max().sqrt() for shape in completions]).mean()


def _squared_gaps(points: Tensor, others: Tensor) -> Tensor:
    """The squared distance from each of `points` to the nearest of `others`."""
    points, others = torch.as_tensor(points), torch.as_tensor(others)
    if points.ndim != 2 or points.shape[1:] != others.shape[1:] or not len(points) or not len(others):
        raise ValueError(
            f"Shapes must be non-empty [N, D] of one D, not {tuple(points.shape)} and {tuple(others.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(points.dtype, others.dtype), torch.float32)
    points, others = points.to(dtype), others.to(dtype)
    # A matrix product is quick but inexact, so it only picks the neighbour, and from centred points.
    with torch.no_grad(), torch.autocast(points.device.type, enabled=False):
        centre = others.mean(0)
        centred = others - centre
        lengths = centred.square().sum(1)
        chunks = (points - centre).split(max(_PAIRS_AT_ONCE // len(others), 1))
        nearest = torch.cat([torch.addmm(lengths, chunk, centred.T, alpha=-2).min(1).indices for chunk in chunks])
    return (points - others[nearest]).square().sum(1)
