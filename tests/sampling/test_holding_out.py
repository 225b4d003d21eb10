"""Which samples folds, strata, groups and subsets take."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from feedline.datamodules import LMDBDataModule, SequenceDataModule
from feedline.testing import plain
from support.selections import SEEDS, numbers

CLASS_SIZES = st.lists(st.integers(6, 70), min_size=1, max_size=12)


def members(data, split):
    return data.dataset(split).all_stored_positions()


def shuffled_labels(sizes, seed):
    return np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))


@given(
    seed=SEEDS,
    sizes=CLASS_SIZES,
    count=st.integers(2, 5),
    fields=st.sets(st.sampled_from(["stratify", "group_by"])),
    tested=st.booleans(),
)
def test_folds_cover_the_data_exactly_once(seed, sizes, count, fields, tested):
    labels = shuffled_labels([6, 9, *sizes], seed)
    options = {
        "label": labels,
        "speaker": np.arange(len(labels)) % 11,
        "split_seed": seed,
        "test_fraction": 0.2 * tested,
    }
    options |= {name: "label" if name == "stratify" else "speaker" for name in fields}
    folds = [numbers(fold=(number, count), **options) for number in range(count)]
    tests = [members(data, "test").tolist() if tested else [] for data in folds]
    assert tests == tests[:1] * count
    assert sorted([*tests[0], *chain(*(members(data, "val") for data in folds))]) == list(range(len(labels)))
    assert all(
        sorted([*tests[0], *members(data, "val"), *members(data, "train")]) == list(range(len(labels)))
        for data in folds
    )


@given(
    seed=SEEDS,
    sizes=CLASS_SIZES,
    val=st.floats(0.1, 0.5),
    test=st.sampled_from([0, 0.1, 1 / 3]),
    subset=st.floats(0.2, 1),
)
def test_stratified_shares_are_right_to_one_sample_a_class(seed, sizes, val, test, subset):
    sizes = np.array([30, *sizes])
    options = {"label": shuffled_labels(sizes, seed), "stratify": "label", "split_seed": seed}
    whole, part = (numbers(val_fraction=val, test_fraction=test, subset=each, **options) for each in (None, subset))

    def counts(data, split):
        return np.bincount(data.field(split, "label"), minlength=len(sizes))

    for split, share in {"val": val, "test": test, "train": 1 - val - test}.items():
        if share:
            assert np.abs(counts(whole, split) - share * sizes).max() < 1
            assert abs(len(whole.dataset(split)) - share * sizes.sum()) < 2
    trained = counts(whole, "train")
    assert len(part.dataset("train")) == (count := round(subset * trained.sum()))
    assert np.abs(counts(part, "train") - count / trained.sum() * trained).max() < 1
    assert (
        set(members(part, "train")) <= set(members(whole, "train"))
        and (members(part, "val") == members(whole, "val")).all()
    )


def test_groups_never_cross_and_the_shares_are_as_close_as_scikit_learns():
    def distance(labels, folds):
        return np.mean([np.abs(np.bincount(labels[fold], minlength=4) / np.bincount(labels) - 1 / 5) for fold in folds])

    ours, theirs = [], []
    for seed in range(30):
        random = np.random.default_rng(seed)
        sizes = random.geometric(1 / 20, random.choice([12, 40, 200]))
        labels = np.concatenate(
            [random.choice(4, size, p=random.dirichlet([3, 1, 1, 0.5])) for size in sizes] + [np.arange(20) % 4]
        )
        groups = np.concatenate([np.repeat(np.arange(len(sizes)), sizes), np.arange(20) % 5])
        options = {"label": labels, "speaker": groups, "stratify": "label", "group_by": "speaker", "split_seed": seed}
        folds = [numbers(fold=(number, 5), **options) for number in range(5)]
        assert not any(set(data.field("train", "speaker")) & set(data.field("val", "speaker")) for data in folds)
        ours.append(distance(labels, [members(data, "val") for data in folds]))
        theirs.append(distance(labels, [fold for _, fold in StratifiedGroupKFold(5).split(labels, labels, groups)]))
    assert np.mean(ours) <= np.mean(theirs) and max(np.subtract(ours, theirs)) < 0.01


@given(SEEDS)
def test_the_test_groups_stay_whatever_is_validated_on(seed):
    speakers = np.random.default_rng(seed).integers(0, 30, 300)
    options = {"speaker": speakers, "group_by": "speaker", "test_fraction": 0.2, "split_seed": seed}
    ways = {}, {"fold": (1, 4)}, {"val_fraction": 0.1}
    assert len({tuple(members(numbers(**options, **each), "test")) for each in ways}) == 1


def test_a_subset_that_loses_a_class_says_so():
    with pytest.warns(UserWarning, match="too small to hold any sample of 'rare'"):
        numbers(label=["common"] * 99 + ["rare"], subset=5, stratify="label").setup()


def test_a_small_share_is_not_left_with_the_small_groups():
    sizes = np.arange(1, 201)
    held = [
        numbers(speaker=np.repeat(sizes, sizes), group_by="speaker", val_fraction=0.1, split_seed=seed).field(
            "val", "speaker"
        )
        for seed in range(20)
    ]
    assert all(len(each) == pytest.approx(2010, abs=2) for each in held) and len({tuple(each) for each in held}) == 20
    assert np.mean([np.unique(each).mean() for each in held]) == pytest.approx(100, abs=20)


def test_a_sources_own_groups_stay_whole_too(speech):
    for options in ({"group_by": "folder"}, {"stratify": "label"}, {"group_by": "label"}):
        data = SequenceDataModule(**speech, segment_length=40, val_fraction=0.3, **options)
        for name in ("name", *filter(None, [options.get("group_by")])):
            assert not set(data.field("train", name)) & set(data.field("val", name))


def test_groups_that_a_given_validation_set_shares_are_named(speech):
    with pytest.warns(UserWarning, match="10 value.s. of 'folder' are in both 'train' and 'val': 'speaker0'"):
        SequenceDataModule(**speech, val=speech["train"], group_by="folder").setup("fit")


def test_larger_subsets_hold_the_smaller_and_statistics_ignore_them(databases):
    small, large = (set(members(numbers(200, subset=each, val_fraction=0.1), "train")) for each in (0.1, 90))
    assert (len(small), len(large)) == (18, 90) and small < large
    make = lambda **options: LMDBDataModule(train=databases[20], val_fraction=0.2, mean="compute", **options)  # noqa: E731
    assert plain(list(make(subset=3).val_dataloader())) == plain(list(make().val_dataloader()))
    assert make(subset=[5, 2], overfit=[1]).field("val", "label").tolist() == [make().field("train", "label")[2]]


@pytest.mark.parametrize(
    ("split", "options", "expected"),
    [
        ("val", {"fold": (1, 8)}, [2, 21, 24, 37, 39]),
        ("val", {"fold": (1, 8), "stratify": "label"}, [2, 11, 19, 21, 37]),
        ("val", {"val_fraction": 0.2, "stratify": "label", "group_by": "speaker"}, [5, 6, 16, 17, 27, 28, 38, 39]),
        ("train", {"subset": 4}, [8, 13, 35, 39]),
        ("train", {"subset": 4, "stratify": "label"}, [8, 13, 35, 39]),
    ],
)
def test_the_choices_are_fixed_for_good_as_checkpoints_rely_on_them(split, options, expected):
    assert (
        members(numbers(label=np.arange(40) % 3, speaker=np.arange(40) ** 2 % 11, **options), split).tolist()
        == expected
    )
