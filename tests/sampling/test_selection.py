"""Fields, balance, weights, subsets, folds, strata and groups."""

from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from feedline import ConfigError, DataError, Draws
from feedline.callbacks import ReplayBuffer
from feedline.datamodules import CombinedDataModule, DatasetDataModule, LMDBDataModule, SequenceDataModule
from feedline.sampling.bucketing import BudgetBatcher
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.weighted import Weighted
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.lmdbs import datum, random_images, write_datums, write_entries

SEEDS = st.integers(0, 2**32)
CLASS_SIZES = st.lists(st.integers(6, 70), min_size=1, max_size=12)


def numbers(size=None, **options):
    """A DataModule whose samples are their positions."""
    fields = {name: options.pop(name) for name in ("label", "speaker") if name in options}
    size = size or len(next(iter(fields.values())))
    return DatasetDataModule(train=range(size), fields=fields, num_workers=0, **options)


def members(data, split):
    return data.dataset(split).all_stored_positions()


def shuffled_labels(sizes, seed):
    return np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))


def drawn(data, passes=1):
    order = data.training_order()
    steps = order.steps(0)
    return np.concatenate([order.samples(next(steps))[0] for _ in range(passes * order.steps_left_in_pass(0))])


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """95 clips of one class and 5 of the other, by 10 speakers."""
    folder, random = tmp_path_factory.mktemp("speech"), np.random.default_rng(0)
    for number in range(100):
        (path := folder / f"speaker{number % 10}/{int(number < 5)}_{number}.wav").parent.mkdir(exist_ok=True)
        soundfile.write(path, random.uniform(-1, 1, random.integers(20, 200)), 8000)
    return {"train": folder, "labels": r"/(\d)_", "cache_dir": tmp_path_factory.mktemp("cache"), "batch_size": 8}


@given(seed=SEEDS, options=st.sampled_from([{}, {"replacement": True}, {"bucket": True}, {"max_batch_steps": 900}]))
def test_balance_draws_each_class_of_a_95_to_5_set_half_of_the_time(speech, seed, options):
    data = SequenceDataModule(**speech, **options, balance="label", seed=seed)
    picks = drawn(data, passes=40)
    assert len(picks) == 4000 and len(set(picks)) == 100
    assert data.field("train", "label")[picks].mean() == pytest.approx(0.5, abs=0.035)


@given(seed=SEEDS, weights=st.lists(st.sampled_from([0, 0, 1e-9, 0.3, 1, 7, 1e3]), min_size=1, max_size=80).filter(any))
def test_a_pass_holds_each_sample_as_often_as_its_weight_says(seed, weights):
    counts = np.bincount(drawn(numbers(len(weights), weights=weights, seed=seed)), minlength=len(weights))
    expected = np.array(weights) / sum(weights) * len(weights)
    assert counts.sum() == len(weights) and (np.abs(counts - expected) < 2).all() and not counts[expected == 0].any()


@pytest.mark.parametrize("replacement", [False, True])
def test_weighted_draws_have_the_right_frequencies_and_values_that_are_fixed_for_good(replacement):
    weights = np.array([1e300, 0, 3e300, 5e299, 1e298, 2e300, 0])
    counts = np.bincount(drawn(numbers(7, weights=weights, replacement=replacement), passes=3000), minlength=7)
    assert counts / counts.sum() == pytest.approx(weights / weights.sum(), abs=0.01)
    picks = Weighted.of(np.arange(100.0), replacement=replacement).pick(Draws(7, 2, np.arange(4)))
    assert picks.tolist() == [[42, 82, 82, 49], [46, 88, 86, 58]][replacement]


@given(seed=SEEDS, size=st.integers(1, 120), budget=st.integers(50, 600), world_size=st.integers(1, 3))
def test_weighted_passes_keep_to_the_budget(seed, size, budget, world_size):
    random = np.random.default_rng(seed)
    lengths, weights = random.integers(1, 50, size), random.random(size) ** 8
    batcher = BudgetBatcher(lengths=lengths, shuffle=True, budget=budget)
    sampler = Weighted.of(weights, replacement=False)
    for rank in range(world_size):
        order = TrainingOrder(sampler=sampler, batcher=batcher, seed=seed, ranks=Ranks(rank, world_size))
        steps = order.steps(0)
        for _ in range(3 * order.steps_left_in_pass(0)):
            batch = lengths[order.samples(step := next(steps))[0]]
            assert len(batch) * batch.max() <= budget
        assert step.end == 3 * size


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


def test_a_combined_module_notices_another_fold(speech):
    def combined(fold):
        return CombinedDataModule(modules=[SequenceDataModule(**speech)], fold=(fold, 4))

    trained, loaded = combined(0), combined(1)
    next(iter(trained.train_dataloader()))
    loaded.load_state_dict(trained.state_dict())
    with pytest.raises(ConfigError, match=r"fold was \[0, 4\] and is now \[1, 4\]"):
        loaded.dataset("val")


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


def test_labels_are_read_without_decoding_and_skipped_records_are_left_out(tmp_path):
    entries = {b"%02d" % number: datum(image, number % 2) for number, image in enumerate(random_images(12))}
    path = write_entries(tmp_path / "lmdb", entries | {b"12": datum(b"\xff\xd8\xff no picture", 7), b"13": b"\x08"})
    with pytest.raises(DataError, match="record 13"):
        LMDBDataModule(train=path, balance="label").setup()
    assert LMDBDataModule(train=path, subset=[12, 3]).field("train", "label").tolist() == [7, 1]
    with pytest.warns(UserWarning, match="2 "):
        data = LMDBDataModule(train=path, on_error="skip", stratify="label", val_fraction=0.5, balance="label")
        assert sorted(data.field("val", "label")) == [0, 0, 0, 1, 1, 1] and len(drawn(data)) == 6


@pytest.mark.parametrize("mode", ["concatenate", "merge"])
def test_combined_modules_share_their_fields(tmp_path, mode):
    paths = [write_datums(tmp_path / str(n), random_images(n), [int(each < 5) for each in range(n)]) for n in (20, 80)]
    options = {"modules": [LMDBDataModule(train=path) for path in paths], "mode": mode, "batch_size": 8}
    data = CombinedDataModule(
        **options, fold=(1, 5), stratify="source", balance="source" if mode == "concatenate" else "label"
    )
    assert Counter(data.field("val", "source").tolist()) == {0: 4, 1: 16}
    batches = list(chain(*[data.train_dataloader()] * 20))
    assert torch.cat([each["source"] for each in batches]).float().mean() == pytest.approx(0.5, abs=0.02)
    if mode == "merge":
        assert torch.cat([each["label"] for each in batches]).float().mean() == pytest.approx(0.5, abs=0.03)
    held = {
        pair
        for each in data.val_dataloader()
        for pair in zip(each["source"].tolist(), each["index"].tolist(), strict=True)
    }
    assert not held & {
        pair for each in batches for pair in zip(each["source"].tolist(), each["index"].tolist(), strict=True)
    }


class Replays(Probe):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "replay": {}}


ALL = {"fold": (1, 3), "stratify": "label", "group_by": "folder", "subset": 0.8, "balance": "label"}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("more", [{"bucket": True}, {"max_batch_steps": 700}, {"steps_per_epoch": 5}])
@pytest.mark.parametrize("replay", [False, True])
def test_all_at_once_resume_exactly(speech, more, replay):
    def trained(*callbacks, checkpoint=None):
        trainer = quiet_trainer(max_steps=18, callbacks=[*callbacks, *[ReplayBuffer(9, "input", max_phase=0)] * replay])
        trainer.fit(model := Replays(), SequenceDataModule(**speech, **ALL, **more), ckpt_path=checkpoint)
        return model.trained

    unbroken = trained(every_step("run"))
    assert all(trained(checkpoint=f"run/{step}.ckpt") == unbroken[step:] for step in (3, 10))


def test_ranks_and_resident_data_get_the_same_weighted_steps(databases):
    options = {"train": databases[20], "weights": np.arange(20), "batch_size": 6, "pad": 1, "subset": 18}
    assert plain(list(LMDBDataModule(**options, resident=True).train_dataloader())) == plain(
        list(LMDBDataModule(**options).train_dataloader())
    )
    order = LMDBDataModule(**options | {"batch_size": 3}).training_order()
    shares = [order.samples(next(replace(order, ranks=Ranks(rank, 2)).steps(6)))[0] for rank in range(2)]
    assert np.stack(shares, 1).ravel().tolist() == drawn(LMDBDataModule(**options))[6:12].tolist()


@pytest.mark.filterwarnings("ignore:The checkpoint was trained on other batches")
@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"balance": "label"}, "balance was None"),
        ({"balance": "label"}, {"balance": "speaker"}, "balance was 'label'"),
        ({"balance": "label"}, {"balance": "label", "label": [0] * 9 + [1] * 11}, "digest of the weights"),
        ({"weights": [1] * 20}, {"weights": [1] * 19 + [2]}, "digest of the weights"),
        ({"subset": 10}, {"subset": 10, "split_seed": 1}, "digest of the chosen samples"),
        ({"subset": [1, 2, 3]}, {"subset": [1, 2, 4]}, "digest of the chosen samples"),
        ({"fold": (0, 2)}, {"fold": (1, 2)}, "fold was .0, 2. and is now .1, 2."),
        ({"val_fraction": 0.5}, {"val_fraction": 0.5, "stratify": "label"}, "stratify was None"),
        ({"val_fraction": 0.5, "group_by": "speaker"}, {"val_fraction": 0.5}, "group_by was 'speaker'"),
    ],
)
def test_each_is_part_of_the_resume_check(before, after, named):
    fields = {"label": [0, 1] * 10, "speaker": list("abcd") * 5, "batch_size": 2}
    next(iter((first := numbers(**fields | before)).train_dataloader()))
    (second := numbers(**fields | after)).load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match=named):
        next(iter(second.train_dataloader()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -2, float("nan")]}, r"2 of the 3 are not: weights\[1\] is -2"),
        ({"weights": [0, 0]}, "All 2 weights are 0"),
        ({"weights": "label"}, "one number for each sample"),
        ({"subset": []}, "0 indices"),
        ({"subset": 0}, "at least 1, but is 0"),
        ({"subset": 1.5}, "up to 1, but is 1.5"),
        ({"subset": [True, False]}, "list of indices, but is bool"),
        ({"fold": (5, 5)}, "5 folds count from 0 to 4"),
        ({"fold": (0, 1)}, "2 to 1,000"),
        ({"fold": 2}, r"takes \(k, n\)"),
        ({"fold": (0, 2), "val_fraction": 0.1}, "both choose"),
        ({"fold": (0, 2), "val": range(3)}, "val and fold are both set"),
        ({"balance": "label", "weights": [1]}, "both say"),
        ({"balance": True}, "name of a field"),
        ({"balance": "label", "shuffle": False}, "shuffle=False"),
        ({"stratify": "label"}, "needs something to split"),
        ({"group_by": "label"}, "set val_fraction or fold"),
        ({"stratify": "label", "group_by": "label", "fold": (0, 2)}, "cannot be both"),
    ],
)
def test_contradictions_are_refused_at_construction(options, message):
    with pytest.raises(ConfigError, match=message):
        numbers(10, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": "lable"}, "no field 'lable'. They have 'label', 'speaker'"),
        ({"weights": [1] * 9}, "weights has 9 numbers, and the train source has 10"),
        ({"weights": [1] + [0] * 9, "subset": [1, 2]}, "all 2 samples that are left"),
        ({"subset": 0.01}, "asks for 0 of the 10"),
        ({"subset": 9, "val_fraction": 0.2}, "asks for 9 of the 8"),
        ({"subset": [10]}, "Index 10 is outside a split of 10"),
        ({"subset": [3, 3]}, "index 3 2 times"),
        ({"fold": (0, 11)}, "needs at least 11 samples, but there are 10"),
        ({"fold": (0, 3), "stratify": "label"}, "at least 3 samples of each value, but 'b' has 2"),
        ({"fold": (0, 3), "group_by": "label"}, "at least 3 groups of samples, but there are 2"),
        ({"balance": "speaker"}, "measurements such as 0.5"),
        ({"balance": "label", "label": ["a"] * 9 + [None]}, "missing values"),
        ({"speaker": [1]}, "'speaker' has 1 values, and train 10 samples"),
    ],
)
def test_what_does_not_fit_the_data_is_named_in_setup(options, message):
    data = numbers(10, **{"label": ["a"] * 8 + ["b"] * 2, "speaker": np.arange(10) / 2} | options)
    with pytest.raises(ConfigError, match=message):
        data.setup("fit")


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


@given(seed=SEEDS, size=st.integers(1, 300))
def test_a_weighted_pick_does_not_depend_on_what_was_picked_before(seed, size):
    weights = np.random.default_rng(seed).random(size) ** 9
    whole = Weighted.of(weights.copy(), replacement=False).pick(Draws(seed, 3, np.arange(size)))
    alone = Weighted.of(weights.copy(), replacement=False)
    assert [alone.pick(Draws(seed, 3, np.array([slot])))[0] for slot in range(size)] == whole.tolist()
    draws = Draws(seed, 3, Draws(seed, 3, np.arange(size)).shuffled(size))
    assert (
        whole == np.searchsorted(weights.cumsum() * size / weights.sum(), draws.slots + draws.offsets(), "right")
    ).all()
