"""A set's own splits, its unread files, and its keys under other names."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
import zarr

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import TrajectoryDataModule
from support.trajectories import FORMATS, LENGTHS, write_aloha, write_lerobot, write_robomimic, write_zarr

pytestmark = pytest.mark.filterwarnings("ignore:.*left out|Skipping")


def episodes_of(data):
    roles = [role for role in ("train", "val", "test", "predict") if data.sources.splits(role)]
    return [np.unique(data.field(role, "episode")).tolist() for role in roles]


def edit_info(root, edit):
    info = json.loads((root / "meta/info.json").read_text())
    edit(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def inspected(capsys, path):
    assert main(["inspect", str(path), "--output", str(path.parent / "previews")]) == 0
    printed = capsys.readouterr().out
    return printed, TrajectoryDataModule(**yaml.safe_load(printed)["data"]["init_args"])


@pytest.mark.parametrize(
    ("roles", "options", "expected"),
    [
        ("train", {}, [[0, 1, 2, 3]]),
        ("train predict", {}, [[0, 1, 2, 3], [0, 1, 2, 3]]),
        ("train val", {}, [[0, 3], [1]]),
        ("val", {}, [[1]]),
        ("test", {}, [[0, 1, 2, 3]]),
        ("train", {"splits": {"train": "valid"}}, [[1]]),
        ("train test", {"splits": {"test": "valid"}}, [[0, 3], [1]]),
        ("train val", {"splits": {"train": None}}, [[0, 2, 3], [1]]),
        ("train val", {"episodes": {"val": [3]}}, [[0, 1, 2], [3]]),
        ("train val", {"episodes": {"train": [1, 3]}}, [[1, 3], [0, 2]]),
        ("train val", {"episodes": {"train": [1, 2, 3], "val": [0, 1]}}, [[2, 3], [0, 1]]),
    ],
)
def test_robomimics_masks(tmp_path, roles, options, expected):
    path, _ = write_robomimic(tmp_path)
    assert episodes_of(TrajectoryDataModule(**dict.fromkeys(roles.split(), path), **options)) == expected


def test_a_split_that_would_be_the_training_episodes_is_refused(tmp_path):
    path, _ = write_robomimic(tmp_path)
    with pytest.raises(DataError, match="no 'test' split. It has 'train', 'valid'"):
        TrajectoryDataModule(train=path, test=path).setup()
    with pytest.raises(ConfigError, match="leaves none for 'val'"):
        TrajectoryDataModule(train=path, val=path, episodes={"train": range(4)}).setup()


def test_a_set_without_masks_beside_one_with_them_is_trained_on(tmp_path):
    write_robomimic(tmp_path / "a")
    write_robomimic(tmp_path / "b", [2, 2], libero=True)
    assert episodes_of(TrajectoryDataModule(train=tmp_path, val=tmp_path)) == [[0, 3, 4, 5], [1]]


def test_lerobots_splits(tmp_path, capsys):
    root, _ = write_lerobot(tmp_path / "set", version="v3.0", video=False)
    edit_info(root, lambda info: info.update(splits={"train": "0:1"}))
    assert episodes_of(TrajectoryDataModule(train=root)) == [[0, 1, 2, 3]]
    edit_info(root, lambda info: info.update(splits={"train": "0:2", "validation": "2:3", "test": "3:4"}))
    assert episodes_of(TrajectoryDataModule(train=root)) == [[0, 1]]
    assert episodes_of(inspected(capsys, root)[1]) == [[0, 1], [2], [3]]
    edit_info(root, lambda info: info.update(splits={"train": "0:2", "test": "half"}))
    with pytest.raises(DataError, match="'half' for the split 'test'"):
        TrajectoryDataModule(train=root).setup()


@pytest.mark.parametrize("layout", ["{}/demos.hdf5", "lift_{}.hdf5", "lift/{}/demos.hdf5"])
def test_folders_and_files_named_by_split(tmp_path, layout, capsys):
    for split, lengths in {"train": [5, 6], "valid": [3], "test": [2]}.items():
        (path := tmp_path / "set" / layout.format(split)).parent.mkdir(parents=True, exist_ok=True)
        write_robomimic(tmp_path / "draft", lengths, libero=True)[0].rename(path)
    data = TrajectoryDataModule(**dict.fromkeys(("train", "val", "test"), tmp_path / "set"))
    assert [len(data.dataset(split)) for split in ("train", "val", "test")] == [11, 3, 2]
    assert data.describe_stream()["rules"] == ["splits"]
    assert len(TrajectoryDataModule(train=tmp_path / "set", splits={"train": None}).dataset("train")) == 16
    _, data = inspected(capsys, tmp_path / "set")
    assert [len(data.dataset(split)) for split in ("train", "val", "test")] == [11, 3, 2]


def test_tasks_with_a_splits_word_in_their_names_are_no_splits(tmp_path):
    for task in ("push_the_toy_train", "lift_the_test_tube", "open_a_door", "shut_a_door"):
        write_robomimic(tmp_path / task, [2], libero=True)
    assert len(TrajectoryDataModule(train=tmp_path).dataset("train")) == 8


@pytest.mark.parametrize("format", FORMATS)
def test_an_episode_is_the_same_through_a_link(tmp_path, format):
    source, _ = FORMATS[format](tmp_path / "set")
    (link := tmp_path / f"link-{source.name}").symlink_to(source)
    assert episodes_of(TrajectoryDataModule(train=source, val=link, episodes={"val": [2]})) == [[0, 1, 3], [2]]


def test_a_link_that_loops_brings_in_nothing(tmp_path):
    root, _ = write_aloha(tmp_path / "set")
    (root / "loop").symlink_to(root)
    assert len(TrajectoryDataModule(train=root).dataset("train")) == sum(LENGTHS)


def test_skipping_and_inspect_count_unread_files(tmp_path, capsys):
    root, _ = write_aloha(tmp_path / "set")
    write_aloha(root / "x/y/z", [2])
    (root / "weights.zarr").mkdir()
    with h5py.File(root / "model.h5", "w") as file:
        file["weights"] = np.zeros(3)
    with pytest.raises(DataError, match="z/episode_0.hdf5 is more than 3 levels below.*3 file"):
        TrajectoryDataModule(train=root).setup()
    printed, data = inspected(capsys, root)
    assert "damaged: 0" in printed and "not read: 3" in printed
    assert len(data.dataset("train")) + len(data.dataset("val")) == sum(LENGTHS)
    assert set(data.skipped["train"]) == {
        str(root / name) for name in ("x/y/z/episode_0.hdf5", "weights.zarr", "model.h5")
    }


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_columns_rename_keys(tmp_path, format, pack):
    source, names = FORMATS[format](tmp_path / "set")
    plain = TrajectoryDataModule(train=source, window={names.camera: [-1, 0]}, normalize={names.action: "min_max"})
    columns = {"eye": names.camera, "goal": names.action, names.state: None}
    renamed = TrajectoryDataModule(
        train=source, columns=columns, window={"eye": [-1, 0]}, normalize={"goal": "min_max"}, pack=pack
    )
    expected, batch = (data.batch("train", [0, 7, 23]) for data in (plain, renamed))
    assert batch.keys().isdisjoint(names)
    for name, stored in {"eye": names.camera, "eye_mask": f"{names.camera}_mask", "goal": names.action}.items():
        assert torch.equal(batch[name], expected[stored])


OPERATORS = np.repeat(["Zoë", "Al\nB", "Zoë", "Cy"], LENGTHS)
PHASES = np.array(["reach", "grasp", "lift"])[np.arange(sum(LENGTHS)) % 3]
STORED = {"who": OPERATORS, "phase": PHASES, "table": np.repeat([7, 8, 7, 9], LENGTHS)}
BY_EPISODE = {name: np.split(values, np.cumsum(LENGTHS)[:-1]) for name, values in STORED.items()}


def with_columns_in_hdf5(root):
    path, _ = write_robomimic(root)
    with h5py.File(path, "r+") as file:
        for number in range(len(LENGTHS)):
            file[f"data/demo_{number}/who"] = BY_EPISODE["who"][number].tolist()
            file[f"data/demo_{number}/phase"] = BY_EPISODE["phase"][number].astype("S")
            file[f"data/demo_{number}/table"] = BY_EPISODE["table"][number][:, None]
    return path


def with_columns_in_lerobot(root):
    write_lerobot(root, version="v2.1", video=False)
    for number, file in enumerate(sorted(root.glob("data/*/*"))):
        table = pq.read_table(file)
        for name, values in BY_EPISODE.items():
            table = table.append_column(name, pa.array(values[number].tolist()))
        pq.write_table(table, file)
    kinds = {"who": "string", "phase": "string", "table": "int64"}
    edit_info(root, lambda info: info["features"].update({n: {"dtype": kinds[n], "shape": [1]} for n in kinds}))
    return root


def with_columns_in_zarr(root):
    path, _ = write_zarr(root)
    for name, values in STORED.items():
        zarr.open_group(path, mode="r+").create_array(f"data/{name}", data=values, chunks=(5,))
    return path


@pytest.mark.parametrize("write", [with_columns_in_hdf5, with_columns_in_lerobot, with_columns_in_zarr])
def test_one_number_or_text_a_frame_is_a_field(tmp_path, write):
    source, columns = write(tmp_path / "set"), {"operator": "who", "task": "phase", "desk": "table"}
    assert TrajectoryDataModule(train=source).batch("train", [0])["who"] == ["Zoë"]
    data = TrajectoryDataModule(train=source, columns=columns)
    batch = data.batch("train", range(sum(LENGTHS)))
    for name, stored in columns.items():
        assert np.ravel(batch[name]).tolist() == data.field("train", name).tolist() == STORED[stored].tolist()
    grouped = TrajectoryDataModule(train=source, columns=columns, group_by="operator", val_fraction=0.4)
    assert set(grouped.field("train", "operator")).isdisjoint(grouped.field("val", "operator"))
    with pytest.raises(ConfigError, match="'operator' holds text"):
        TrajectoryDataModule(train=source, columns=columns, window={"operator": [0]}).setup()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"goal": "action"}, "'action' cannot be served, as .* has no such key.*'actions'"),
        ({"action": None}, "leaves out 'action', which is not stored"),
        ({"frame": "actions"}, "every sample has of its own"),
        ({"task": "actions"}, "a key of their own"),
        ({"label": ["actions"]}, "one stored key"),
    ],
)
def test_wrong_columns(tmp_path, columns, message):
    with pytest.raises(ConfigError, match=message):
        TrajectoryDataModule(train=write_robomimic(tmp_path)[0], columns=columns).setup()
