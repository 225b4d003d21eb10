import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from feedline import ConfigError, DataError
from feedline.datamodules import SceneDataModule, ScenePairDataModule
from feedline.datamodules.scenes import Configurations, Scenes, generate_scenes, write_scenes

pytestmark = pytest.mark.filterwarnings("ignore:.*with no object")


def arrays(target_counts, ref_counts, labels, width=10):
    random = np.random.default_rng(0)
    sets = [[random.normal(size=(count, width)) for count in counts] for counts in (target_counts, ref_counts)]
    owners = [np.repeat(np.arange(len(counts)), counts) for counts in (target_counts, ref_counts)]
    return Scenes(np.vstack(sets[0]), owners[0], np.vstack(sets[1]), owners[1], labels, len(target_counts)), sets


@given(
    counts=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=9),
    width=st.integers(1, 12),
    side=st.sampled_from([None, "targets", "refs"]),
    picks=st.lists(st.integers(0, 99), min_size=1, max_size=7),
)
def test_batches_equal_the_samples_and_pyg(counts, width, side, picks):
    from torch_geometric.data import Batch, Data

    sizes = dict(zip(("targets", "refs"), zip(*counts, strict=True), strict=True))
    labelled = sizes[side] if side else [1] * len(counts)
    if not sum(labelled):
        return
    labels = np.arange(sum(labelled)) / 2
    scenes, sets = arrays(sizes["targets"], sizes["refs"], labels, width)
    data = SceneDataModule(train=scenes, task="object" if side else "scene", labelled_side=side, label_type="float")
    picks = [pick % len(counts) for pick in picks]
    for batch in (data.batch("train", picks), data.collate_fn([data.dataset("train")[pick] for pick in picks])):
        assert list(batch) == ["index", "targets", "refs", "label"] and batch["index"].tolist() == picks
        for key, stored in zip(("targets", "refs"), sets, strict=True):
            graphs = Batch.from_data_list([Data(x=torch.tensor(stored[pick]).float()) for pick in picks])
            assert torch.equal(batch[key].values, graphs.x) and torch.equal(batch[key].batch, graphs.batch)
            assert torch.equal(batch[key].offsets, graphs.ptr)
        expected = [np.split(labels, np.cumsum(labelled))[pick].tolist() for pick in picks]
        assert [label.reshape(-1).tolist() for label in batch["label"]] == expected


def test_geometry_recovers_every_label_of_the_real_parts_file(real_data):
    data = SceneDataModule(train=real_data / "scenes/parts_200.txt", batch_size=64)
    batches = list(data.train_dataloader())
    totals = [sum(len(batch["index"]) for batch in batches)]
    assert totals + [sum(len(b[key].values) for b in batches) for key in ("targets", "refs")] == [200, 580, 1050]
    looks = [0, 1, 2, 4, 5, 6]
    for batch in batches:
        for query, scene, label in zip(batch["targets"], batch["refs"], batch["label"], strict=True):
            matched = scene[torch.cdist(query[:, looks], scene[:, looks]).argmin(1)]
            scale = (matched[:, 3] / query[:, 3]).mean()
            residual = (matched[:, 7:9] - matched[:, 7:9].mean(0)) - scale * (query[:, 7:9] - query[:, 7:9].mean(0))
            assert residual.abs().max() < 1e-4 if label else residual.norm(dim=1).max() > 0.3


def test_examples_that_share_a_query_are_held_out_together():
    targets, t_batch, refs, r_batch, labels, _ = generate_scenes("parts", 40)
    first_left_out = (
        targets[t_batch > 0],
        t_batch[t_batch > 0] - 1,
        refs[r_batch > 0],
        r_batch[r_batch > 0] - 1,
        labels[1:],
    )
    data = SceneDataModule(train=first_left_out, val_fraction=0.25)
    train, val = ({(int(sample["index"]) + 1) // 2 for sample in data.dataset(split)} for split in ("train", "val"))
    assert len(val) == 5 and train == set(range(20)) - val


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0] * 4, {}, "Set task='object'"),
        ([0] * 4, {"task": "object"}, "fit the objects of both"),
        ([0] * 2, {"task": "object"}, "Set task='scene'"),
        ([0] * 3, {}, "3 labels fit neither"),
        ([0, 0.5], {}, "label_type='float'"),
        ([0, math.nan], {"label_type": "float"}, r"labels\[1\] holds a NaN"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, options, message):
    with pytest.raises(DataError, match=message):
        SceneDataModule(train=arrays([1, 3], [2, 2], labels)[0], **options).setup()


def test_plain_lists_and_a_last_empty_example():
    given = [[1.0], [2.0]], [0, 0], [], [], torch.tensor([[1], [0], [1]])
    with pytest.raises(DataError, match="examples=3"):
        SceneDataModule(train=given).setup()
    batch = SceneDataModule(train=Scenes(*given, examples=3)).batch("train", [2, 0])
    assert batch["targets"].counts.tolist() == [0, 2] and batch["refs"].values.shape == (0, 1)
    with pytest.raises(DataError, match=r"t_batch\[1\].*lower than"):
        SceneDataModule(train=([[1.0], [2.0]], [1, 0], None, None, [0, 1])).setup()


def configuration_list(path, ids):
    counts = np.arange(len(ids)) % 3
    objects = np.repeat(np.arange(len(ids)) + 100.0, counts)[:, None] * np.ones(10)
    write_scenes(path, Configurations(objects, counts, np.array(ids)))
    return path


def served(loader, scenes):
    return [
        (*divmod(index, scenes), label)
        for b in loader
        for index, label in zip(b["index"].tolist(), b["label"].tolist(), strict=True)
    ]


@given(ids=st.lists(st.integers(0, 4), max_size=14), epsilon=st.sampled_from([None, 0, 0.2, 0.5, 1]))
def test_pairs_match_brute_force(tmp_path_factory, ids, epsilon):
    ids = [7, *ids, 0]
    data = ScenePairDataModule(train=configuration_list(tmp_path_factory.mktemp("list") / "list", ids), epsilon=epsilon)
    every = [(a, b, int(ids[a] == ids[b])) for a, b in itertools.product(range(len(ids)), repeat=2)]
    same, pairs = {pair for pair in every if pair[2]}, served(data.train_dataloader(), len(ids))
    assert len(set(pairs)) == len(pairs) and same <= set(pairs) <= set(every)
    others = len(every) - len(same)
    kept = {None: min(len(same), others), 0: 0, 0.2: others / 4, 0.5: others, 1: others}[epsilon]
    assert abs(len(pairs) - len(same) - kept) <= 0.5


def test_a_pair_holds_its_scenes_with_unit_colours(tmp_path):
    data = ScenePairDataModule(train=configuration_list(tmp_path / "list", [0, 0, 1, 1, 1]), one_hot=True)
    batch = data.batch("train", range(len(data.dataset("train"))))
    for index, *scenes, label in zip(*batch.values(), strict=True):
        numbers = divmod(int(index), 5)
        assert label.tolist() == ([0, 1] if (numbers[0] < 2) == (numbers[1] < 2) else [1, 0])
        for number, scene in zip(numbers, scenes, strict=True):
            row = torch.tensor(100.0 + number) / torch.tensor([1, 1, 1, 1, 255, 255, 255, 1, 1, 1])
            assert torch.equal(scene, row.expand(number % 3, 10))


def test_whole_ids_are_held_out(tmp_path):
    path = configuration_list(tmp_path / "list", np.arange(40) // 4)
    data = ScenePairDataModule(train=path, val_fraction=0.3)
    train, val = (
        {scene // 4 for pair in served(each, 40) for scene in pair[:2]}
        for each in (data.train_dataloader(), data.val_dataloader())
    )
    assert len(val) == 3 and train == set(range(10)) - val and len(data.dataset("val")) == 2 * 3 * 16
    with pytest.raises(ConfigError, match="'val' share of the 10 ids .* holds one id"):
        ScenePairDataModule(train=path, val_fraction=0.1).setup()


def test_billions_of_pairs_take_the_memory_of_their_scenes(tmp_path):
    path = configuration_list(tmp_path / "list", np.arange(100_000) // 10_000)
    ScenePairDataModule(train=path).batch("train", [0])
    tracemalloc.start()
    data = ScenePairDataModule(train=path, val_fraction=0.2, batch_size=512, on_error="skip")
    batches = [next(iter(loader)) for loader in (data.train_dataloader(), data.val_dataloader())]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data.dataset("train")) == 16 * 10**8 and peak < 20e6
    assert all(0.4 < batch["label"].float().mean() < 0.6 for batch in batches)


def picture(objects, pixels, view="world"):
    data = SceneDataModule(train=(objects, [0] * len(objects), None, None, [0]), render=pixels, view=view)
    return data.batch("train", [0])["target_image"][0].numpy()


@pytest.mark.parametrize("orientation", [0, 0.4, 2.5])
@pytest.mark.parametrize(("shape", "corners", "offset"), [(0, 4, math.pi / 4), (1, 360, 0), (2, 3, 0)])
def test_shapes_match_pillows_polygons(shape, corners, offset, orientation):
    drawn = picture([[*np.eye(3)[shape], 4, 1, 0.5, 0, 14, 7, orientation]], 400)
    angles = orientation + offset + np.arange(corners) * 2 * math.pi / corners
    expected = Image.new("1", (400, 400))
    ImageDraw.Draw(expected).polygon([(140 + 80 * math.sin(a), 120 - 80 * math.cos(a)) for a in angles], 1)
    assert ((drawn[0] > 0) != np.array(expected)).sum() < 0.04 * np.array(expected).sum()
    assert drawn[:, 120, 140].tolist() == [1, 0.5, 0] and not drawn[:, 0, 0].any()


def test_later_objects_cover_earlier_ones_and_far_ones_are_cropped():
    disc = [0, 1, 0, 5]
    objects = [[*disc, 1, 0, 0, 10, 10, 0], [*disc, 0, -1, 2, 10, 14, 0], [*disc, 1, 1, 1, -1e30, 1e30, 0]]
    drawn = picture(objects, 60, "wide")
    assert drawn[:, 30, 26].tolist() == [1, 0, 0] and drawn[:, 30, 32].tolist() == [0, 0, 1] and not drawn[1].any()


def test_a_file_that_lost_an_object_and_colours_on_0_to_1_are_refused(tmp_path):
    row = " 1 0 0 1 0.5 0.5 0.5 1 1 0\n"
    (tmp_path / "set").write_text(f"targets\n0{row}refs\nlabels\n1\nt_idx\n0 1\n")
    with pytest.raises(DataError, match="'t_idx' lists 2 rows, but 'targets' has 1"):
        SceneDataModule(train=tmp_path / "set").setup()
    (tmp_path / "list").write_text(f"0\n{row}\n1\n{row}\n")
    with pytest.raises(DataError, match="colours on 0-1"):
        ScenePairDataModule(train=tmp_path / "list").setup()
