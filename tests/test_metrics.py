import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feedline import metrics


def gaps(first, second):
    return ((first[:, None].double().numpy() - second[None].double().numpy()) ** 2).sum(2).min(1)


def chamfer(first, second):
    return gaps(first, second).mean() + gaps(second, first).mean()


@given(st.integers(0, 999), st.sampled_from([0, 1e4]), st.booleans())
def test_against_brute_force(seed, offset, cells):
    random = np.random.default_rng(seed)
    shapes = [torch.tensor(random.normal(offset, 5, (random.integers(1, 30), 3))).float() for _ in range(5)]
    partial, other, *three = [shape.int() for shape in shapes] if cells else shapes
    a, b, c = three
    assert metrics.chamfer_distance(a, b) == pytest.approx(chamfer(a, b), rel=1e-4)
    mmd = np.mean([min(chamfer(reference, shape) for shape in three) for reference in (partial, other)])
    assert metrics.minimum_matching_distance([partial, other], iter(three)) == pytest.approx(mmd, rel=1e-4)
    assert metrics.total_mutual_difference(three) == pytest.approx(
        chamfer(a, b) + chamfer(a, c) + chamfer(b, c), rel=1e-4
    )
    uhd = np.mean([gaps(partial, shape).max() ** 0.5 for shape in three])
    assert metrics.unidirectional_hausdorff_distance(partial, three) == pytest.approx(uhd, rel=1e-4)


def test_undefined_scores_are_errors():
    with pytest.raises(ValueError, match="non-empty"):
        metrics.chamfer_distance(torch.ones(0, 3), torch.ones(2, 3))
    with pytest.raises(ValueError, match="at least 2"):
        metrics.total_mutual_difference([torch.ones(2, 3)])
