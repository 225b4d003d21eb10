"""RLDS sets: their features, splits, last steps and damage."""

import io
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
import pytest
import torch

from feedline import DataError
from feedline.datamodules import TrajectoryDataModule
from feedline.testing import DataModuleContract
from support import raw_samples
from support import trajectories as made
from support.rlds import TEXT, example, framed, group, image, read_examples, sequence, tensor, write_set
from support.trajectories import pictures, png

pytestmark = pytest.mark.filterwarnings("ignore:These keys are left out")

FIRST, SECOND = (f"arm-train.tfrecord-0000{number}-of-00002" for number in range(2))
ACTIONS = group(steps=sequence(group(action=tensor("float32"))))


def whole(data, split="train"):
    return data.batch(split, range(len(data.dataset(split))))


def acting(*firsts):
    """A shard of episodes of two steps, whose actions count on from these."""
    return [{"steps/action": np.float32([first, first + 1])} for first in firsts]


def first_actions(data, split):
    return whole(data, split)["action"][::2].tolist()


def jpeg(pixels, **options):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def test_every_kind_of_feature_gives_what_was_written(tmp_path):
    random = np.random.default_rng(0)
    floats, small = random.normal(size=(3, 40, 30, 1)).astype("f4"), random.normal(size=(3, 2, 2))
    counts = random.integers(-(2**31), 2**31, (3, 40, 30))
    depth, grey = random.integers(0, 2**16, (3, 8, 9, 1), "u2"), random.integers(0, 256, (3, 8, 9, 1), "u1")
    extremes, rgb = np.array([-(2**63), 2**63 - 1, -1]), pictures(range(3))
    turned = PIL.Image.Exif()
    turned[0x0112] = 3
    jpegs = [jpeg(each, exif=turned) for each in rgb]
    kinds = {
        "float64": (tensor("float64", 2, 2), small, small.astype("f4")),
        "bool": (tensor("bool"), small[:, 0, 0] > 0, None),
        "int64": (tensor("int64"), extremes, None),
        "label": ({"classLabel": {"numClasses": "3"}}, np.arange(3), None),
        "large_floats": (tensor("float32", 40, 30, 1), floats, None),
        "large_integers": (tensor("int32", 40, 30), counts, None),
        "bytes": (tensor("float64", 2, 2, encoding="bytes"), [each.tobytes() for each in small], small.astype("f4")),
        "zlib": (tensor("float32", 40, 30, 1, encoding="zlib"), [zlib.compress(each) for each in floats], floats),
        "float_depth": (image("float32", 40, 30, 1), [png(each.view("u1")) for each in floats], floats),
        "depth": (image("uint16", 8, 9, 1), [png(each[..., 0]) for each in depth], depth),
        "grey": (image("uint8", 8, 9, 1), [png(each[..., 0]) for each in grey], grey),
        "png": (image("uint8", *rgb.shape[1:]), list(map(png, rgb)), rgb),
        "any_size": (image("uint8", -1, -1, 3), list(map(png, rgb)), rgb),
        "jpeg": (image("uint8", *rgb.shape[1:]), jpegs, np.stack([PIL.Image.open(io.BytesIO(x)) for x in jpegs])),
        "raw_picture": (tensor("uint8", *rgb.shape[1:]), rgb, None),
    }
    step = group(
        observation=group(deep=group(**{name: kind[0] for name, kind in kinds.items()})),
        pair=sequence(tensor("float32", 2), 2),
        objects=sequence(tensor("float32")),
        note=TEXT,
    )
    extra = tensor("int64", optional=True)
    features = group(steps=sequence(step), about=group(by=TEXT, goal=kinds["png"][0]), won=tensor("bool"), extra=extra)
    values = {f"steps/observation/deep/{name}": kind[1] for name, kind in kinds.items()}
    values |= {"steps/pair/ragged_flat_values": small, "steps/note": [b"a", b"", "ö".encode()]}
    values |= {"about/by": [b"Al"], "about/goal": [png(rgb[2])], "won": np.array([True])}
    write_set(tmp_path, features, train=[[values]])

    with pytest.warns(UserWarning, match="'objects', as it has no fixed size; 'extra', as some episodes lack it"):
        batch = whole(TrajectoryDataModule(train=tmp_path, columns={"note": "note", "by": "about/by"}, dtype="uint8"))
    for name, (_, stored, expected) in kinds.items():
        served = batch[f"observation/deep/{name}"]
        served = served.movedim(1, -1) if served.dtype == torch.uint8 else served
        assert np.array_equal(served, stored if expected is None else expected), name
    assert batch["observation/deep/raw_picture"].dtype == torch.uint8 and batch["won"].tolist() == [True] * 3
    assert np.array_equal(batch["pair"], small.astype("f4")) and batch.keys().isdisjoint(["extra", "objects"])
    assert np.array_equal(batch["about/goal"].movedim(1, -1), rgb[[2, 2, 2]])
    assert (batch["note"], batch["by"]) == (["a", "", "ö"], ["Al"] * 3)


@pytest.mark.parametrize(
    ("step", "values"),
    [
        ({"language_instruction": TEXT}, {"steps/language_instruction": [b"push", "öffne".encode()]}),
        (
            {"observation": group(natural_language_instruction=tensor("string"))},
            {"steps/observation/natural_language_instruction": [b"push", "öffne".encode()]},
        ),
        (
            {"observation": group(instruction=tensor("int32", 8))},
            {"steps/observation/instruction": np.array([b"push", "öffne".encode()], "S8").view("u1")},
        ),
    ],
)
def test_the_instruction_is_the_task(step, values, tmp_path):
    features = group(steps=sequence(group(action=tensor("float32"), **step)))
    write_set(tmp_path, features, train=[[acting(1)[0] | values], [acting(3)[0] | values]])
    assert whole(TrajectoryDataModule(train=tmp_path))["task"] == ["push", "öffne"] * 2


def test_the_features_of_older_writers_are_read(tmp_path):
    def typed(name, content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    step = typed("FeaturesDict", {"action": typed("Tensor", {"shape": [], "dtype": "float32"})})
    features = typed("FeaturesDict", {"steps": typed("Dataset", {"feature": step, "length": None})})
    write_set(tmp_path, features, train=[acting(1, 3)])
    assert first_actions(TrajectoryDataModule(train=tmp_path), "train") == [1, 3]


def test_a_last_step_is_a_sample_only_if_it_holds_an_action_or_a_reward(tmp_path):
    def episode(action, reward, is_last=True):
        ends = np.array([False, False, is_last])
        values = {"action/arm": np.float32([1, 2, action]), "reward": np.float32([0, 0, reward])}
        return {f"steps/{name}": value for name, value in (values | {"is_last": ends, "is_terminal": ends}).items()}

    number, mark = tensor("float32"), tensor("bool")
    features = group(steps=sequence(group(action=group(arm=number), reward=number, is_last=mark, is_terminal=mark)))
    episodes = [episode(0, 0), episode(np.nan, np.nan), episode(3, 0), episode(0, 1), episode(0, 0, is_last=False)]
    write_set(tmp_path, features, train=[episodes])
    batch = whole(TrajectoryDataModule(train=tmp_path, window={"action/arm": [0, 1]}))
    assert batch["episode"].bincount().tolist() == [2, 2, 3, 3, 3]
    assert batch["action/arm"][1].tolist() == [2, 2] and batch["action/arm_mask"][1].tolist() == [True, False]
    assert batch["is_terminal"].nonzero().ravel().tolist() == [1, 3, 6, 9]


def test_each_argument_gets_its_split_and_no_other_is_read(tmp_path):
    write_set(tmp_path, ACTIONS, train=[acting(1), [], acting(3)], test=[acting(5)], val=[acting(7)])
    data = TrajectoryDataModule(train=tmp_path, val=tmp_path, test=tmp_path)
    assert [first_actions(data, split) for split in ("train", "val", "test")] == [[1, 3], [7], [5]]
    assert whole(data, "val")["episode"].tolist() == [3, 3]
    assert first_actions(TrajectoryDataModule(train=tmp_path, splits={"train": None}), "train") == [1, 3, 5, 7]
    (tmp_path / "arm-val.tfrecord-00000-of-00001").write_bytes(b"never opened")
    assert first_actions(TrajectoryDataModule(train=tmp_path, val=tmp_path, splits={"val": "test"}), "val") == [5]


def test_a_set_without_splits_beside_one_with_splits_is_all_training_data(tmp_path):
    write_set(tmp_path / "a/0.1.0", ACTIONS, train=[acting(1)], val=[acting(3)])
    write_set(tmp_path / "b/0.9.0", ACTIONS, train=[acting(50)])
    write_set(tmp_path / "b/0.10.0", ACTIONS, train=[acting(5)])
    data = TrajectoryDataModule(train=tmp_path, val=tmp_path)
    assert [first_actions(data, split) for split in ("train", "val")] == [[1, 5], [3]]


def test_an_episode_that_validation_holds_too_is_not_trained_on(tmp_path):
    features = group(steps=sequence(group(action=tensor("float32"), reward=tensor("float32"))))
    first, second = (values | {"steps/reward": np.ones(2)} for values in acting(1, 3))
    write_set(tmp_path, features, train=[[first, second]], val=[[dict(reversed(first.items()))]])
    with pytest.warns(UserWarning, match="1 of the 2 stored samples of 'train' are also in 'val'"):
        assert first_actions(TrajectoryDataModule(train=tmp_path, val=tmp_path), "train") == [3]


def test_some_shards_are_a_source_and_keep_their_episodes_numbers(tmp_path):
    source, _ = made.write_rlds(tmp_path)
    (source / FIRST).unlink()
    with pytest.raises(DataError, match=f"{FIRST}, of 2 episode.* is missing.* by a pattern"):
        TrajectoryDataModule(train=source).setup()
    assert whole(TrajectoryDataModule(train=f"{source}/*.tfrecord-*"))["episode"].unique().tolist() == [2, 3]
    (source / "features.json").unlink()
    with pytest.raises(DataError, match="has no dataset_info.json and features.json beside it"):
        TrajectoryDataModule(train=source / SECOND).setup()


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def changed(**changes):
    def record(values):
        values |= {f"steps/{name}": value for name, value in changes.items()}
        return framed(example({path: value for path, value in values.items() if value is not None}))

    return record


IN_EPISODE_1 = {
    "flipped bit": (lambda values: flipped(framed(example(values)), 500), "does not match its checksum"),
    "header": (lambda values: flipped(framed(example(values)), 3), "header does not match its checksum"),
    "cut": (lambda values: framed(example(values))[:-9], "ends inside its record"),
    "no record": (lambda values: b"", "ends before it"),
    "no example": (lambda values: framed(b"\x0a\x7fshort"), "no tf.train.Example"),
    "absent key": (changed(action=None), "no 'action'"),
    "few rows": (changed(action=np.ones((8, 3))), "'action' has 8 rows, and the episode has 9"),
    "other shape": (changed(action=np.ones((10, 2))), "'action' does not have the type and the shape"),
    "other type": (changed(action=np.ones((9, 3), int)), "'action' does not have the type and the shape"),
    "NaN": (changed(action=np.full((9, 3), np.nan)), "'action' is nan"),
    "no picture": (changed(**{"observation/image": [b"text"] * 9}), "4 bytes"),
    "larger picture": (changed(**{"observation/image": [jpeg(np.zeros((40, 40, 3), "u1"))] * 9}), "in place of 16x24"),
    "smaller picture": (changed(**{"observation/image": [jpeg(np.zeros((8, 8, 3), "u1"))] * 9}), "in place of 16x24"),
    "cut picture": (changed(**{"observation/image": [jpeg(pictures(0))[:-40]] * 9}), "a damaged JPEG"),
}


@pytest.mark.parametrize("name", IN_EPISODE_1)
def test_a_damaged_episode_is_named_or_skipped(name, tmp_path):
    record, message = IN_EPISODE_1[name]
    source, _ = made.write_rlds(tmp_path)
    first, second = map(made.rlds_episode, made.rows_by_episode()[:2])
    (source / FIRST).write_bytes(framed(example(first)) + record(second))
    message = f"episode 1 in .*{FIRST}.*{message}"
    with pytest.raises(DataError, match=message):
        whole(TrajectoryDataModule(train=source, pack=False))
    with pytest.warns(UserWarning, match=message):
        batch = whole(TrajectoryDataModule(train=source, on_error="skip", pack=False, dtype="uint8"))
    assert np.array_equal(batch["observation/image"].movedim(1, -1), pictures([*range(5), *range(14, 24)]))


def nested(depth):
    return group(inner=nested(depth - 1)) if depth else tensor("float32")


def split(**changes):
    return {"splits": [{"name": "train", "shardLengths": ["2", "2"]} | changes]}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("dataset_info.json", {"fileFormat": "array_record"}, "only 'tfrecord' is read"),
        ("dataset_info.json", split(shardLengths=["1", "2"]), "holds more than the 1 episode"),
        ("dataset_info.json", split(shardLengths=[str(2**40)]), "limit"),
        ("dataset_info.json", split(filepathTemplate="../{SHARD_INDEX}"), "leads out of the set"),
        ("dataset_info.json", split(filepathTemplate=FIRST), "several shards one name"),
        ("features.json", group(label=tensor("int64")), "is not RLDS"),
        ("features.json", group(steps=sequence(nested(20))), "limit of 16 nested levels"),
    ],
)
def test_a_set_that_cannot_be_read_says_why(file, changes, message, tmp_path):
    source, _ = made.write_rlds(tmp_path)
    (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | changes))
    with pytest.raises(DataError, match=message):
        TrajectoryDataModule(train=source).setup()


def test_zlib_data_unpacks_to_no_more_than_is_declared(tmp_path):
    features = group(steps=sequence(group(action=tensor("float32", 2, encoding="zlib"))))
    write_set(tmp_path, features, train=[[{"steps/action": [zlib.compress(bytes(10**6))]}]])
    with pytest.raises(DataError, match="holds more than float32"):
        TrajectoryDataModule(train=tmp_path).setup()


def test_a_shard_that_is_written_again_is_indexed_again(tmp_path):
    for firsts in ([1, 3], [5, 7]):
        write_set(tmp_path, ACTIONS, train=[acting(*firsts)])
        assert first_actions(TrajectoryDataModule(train=tmp_path), "train") == firsts


@pytest.fixture
def bridge(real_data):
    return real_data / "trajectories/rlds_bridge"


def test_bridge_equals_what_protobuf_and_pillow_read(bridge):
    records = read_examples(next(bridge.glob("*/*-train.*")))
    data = TrajectoryDataModule(train=bridge, columns={"path": "episode_metadata/file_path"}, pack=False, dtype="uint8")
    batch = whole(data)
    batch |= {"language_instruction": batch["task"], "episode_metadata/file_path": batch["path"]}
    for path in records[0]:
        stored = [value for record in records for value in record[path] * (1 if "steps/" in path else 10)]
        served = batch[path.removeprefix("steps/")]
        if "observation/image" in path:
            assert np.array_equal(served.movedim(1, -1), [PIL.Image.open(io.BytesIO(each)) for each in stored])
        elif isinstance(served, list):
            assert served == [each.decode() for each in stored]
        else:
            assert served.ravel().tolist() == stored


def windows_of(source, **options):
    window = {f"observation/image_{number}": [-1, 0] for number in range(2)} | {"action": range(8)}
    return TrajectoryDataModule(train=source, keys=list(window), window=window, batch_size=16, pack=False, **options)


def needed_bytes(bridge):
    """Of the pictures of all those windows. An episode's last one is in one window, and each other one in two."""
    records = read_examples(next(bridge.glob("*/*-train.*")))
    cameras = [record[f"steps/observation/image_{number}"] for record in records for number in range(2)]
    return sum(2 * sum(map(len, frames)) - len(frames[-1]) for frames in cameras)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="only Linux counts the bytes that a process reads")
def test_an_epoch_reads_little_more_than_its_pictures(bridge):
    loader = windows_of(bridge, num_workers=0).train_dataloader()
    list(loader)
    before = psutil.Process().io_counters().read_chars
    list(loader)
    assert 0.8 < (psutil.Process().io_counters().read_chars - before) / needed_bytes(bridge) < 1.1


@pytest.mark.slow
class TestBridge(DataModuleContract):
    module = TrajectoryDataModule
    start_method = "forkserver"

    @pytest.fixture(autouse=True)
    def stored(self, bridge):
        self.shard = next(bridge.glob("*/*-train.*"))

    def arguments(self, folder):
        """A copy, as one test takes the data away."""
        source = shutil.copytree(self.shard.parent, folder / "bridge", copy_function=shutil.copyfile) / self.shard.name
        source.parent.chmod(0o755)
        window = {"observation/image_0": [-1, 0], "action": range(3)}
        options = {"keys": list(window), "window": window, "episodes": [0, 1], "pack": False}
        return {"train": source, "val": source, "predict": source, "splits": {"train": None, "val": None}, **options}

    def raw_sample(self, data, place):
        return raw_samples.raw_sample(data, place, "predict")

    def expected(self, index):
        episode, step = divmod(index, 10)
        actions = np.float32(read_examples(self.shard)[episode]["steps/action"]).reshape(10, -1)
        return {"action": actions[np.minimum(step + np.arange(3), 9)], "frame": step}
