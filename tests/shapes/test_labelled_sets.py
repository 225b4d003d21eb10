"""The layouts in which clouds with labelled points are published."""

import shutil
import struct
import tarfile

import imagecodecs
import numpy as np
import pytest

from feedline import DataError
from feedline.datamodules import PointCloudDataModule, VoxelDataModule
from support import labelled_clouds as sets
from support.labelled_clouds import COLOURS, KITTI, columns, table, text
from support.point_values import ROWS, assert_follow, untidy
from support.shapes import write, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes")


def packed(root, kind):
    return root if kind == "folder" else shutil.make_archive(root, kind, root.parent, root.name)


containers = pytest.mark.parametrize("kind", ["folder", "zip", "tar"])


@containers
def test_scans_with_label_files(tmp_path, kind):
    source = packed(sets.write_scans(tmp_path / "set"), kind)
    batch = PointCloudDataModule(train=source, fields=KITTI).batch("train", range(3))
    assert "label" not in batch
    for number, rows in enumerate(map(table, range(3))):
        assert_follow(batch, columns(rows, "xyz"), rows["label"], columns(rows, ["intensity"]), number)
    with pytest.raises(DataError, match="fields"):
        PointCloudDataModule(train=source).setup()


@pytest.mark.parametrize("form", ["shard", "folder"])
def test_label_files_beside_their_scans(tmp_path, form):
    for name in "ab":
        write(tmp_path / f"set/{name}.bin", columns(ROWS, KITTI).tobytes())
        write(tmp_path / f"set/{name}.label", ROWS["label"].astype("<u4").tobytes())
    with tarfile.open(tmp_path / "shard-0.tar", "w") as shard:
        for file in sorted((tmp_path / "set").iterdir()):
            shard.add(file, file.name)
    source = tmp_path / {"shard": "shard-0.tar", "folder": "set"}[form]
    for named in ({"point_label": ".label"}, None):
        batch = PointCloudDataModule(train=source, fields=KITTI, columns=named).batch("train", [1])
        assert_follow(batch, columns(ROWS, "xyz"), ROWS["label"], columns(ROWS, ["intensity"]))
    (tmp_path / "set/a.label").unlink()
    with pytest.raises(DataError, match=r"a.bin has no labels"):
        PointCloudDataModule(train=tmp_path / "set", fields=KITTI).setup()


@containers
def test_shapenet_part(tmp_path, kind):
    root = sets.write_parts(tmp_path / "set")
    for file in root.rglob("*.*"):
        file.write_bytes(untidy(file.read_bytes()))
    source = packed(root, kind)
    data = PointCloudDataModule(train=source, test=source, normals=True)
    assert data.classes == ["Mug", "Table"] and data.field("train", "label").tolist() == [1, 1, 0, 0]
    batch, stored = data.batch("test", [0, 1]), sets.part(5)
    assert batch["name"] == ["01/s04", "02/s05"]
    assert_follow(batch, stored[:, :3], stored[:, 6], place=1)
    assert np.array_equal(batch["normals"][1], stored[batch["point_index"][1], 3:6])


def test_shapenet_parts_missing_and_unlisted_shapes_are_named(tmp_path):
    root = sets.write_parts(tmp_path)
    (root / "01/s00.txt").unlink()
    with pytest.raises(DataError, match=r"s00.txt is missing"):
        PointCloudDataModule(train=root).setup()
    write(root / "01/stray.txt", text(sets.part(0)))
    with pytest.raises(DataError, match=r"stray.txt is in no split's list"):
        PointCloudDataModule(test=root).setup()
    assert len(PointCloudDataModule(train=root, splits={"train": None}).dataset("train")) == 6


def test_modelnets_text_form(tmp_path):
    names = ["night_stand_0001", "night_stand_0002", "cup_0001", "cup_0002"]
    for number, name in enumerate(names):
        write(tmp_path / name[:-5] / f"{name}.txt", text(sets.part(number)[:, :6], ","))
    for listed, own in {"40_train": names[::2], "40_test": names[1::2], "10_train": names[:1]}.items():
        write(tmp_path / f"modelnet{listed}.txt", "\n".join(own))
    data = PointCloudDataModule(train=tmp_path, test=tmp_path, normals=True)
    batch = data.batch("test", [0, 1])
    assert data.classes == ["cup", "night_stand"] and batch["name"] == ["cup/cup_0002", "night_stand/night_stand_0002"]
    assert_follow(batch, sets.part(3)[:, :3])
    assert PointCloudDataModule(train=tmp_path / "modelnet10_train.txt").classes == ["night_stand"]
    assert VoxelDataModule(test=tmp_path).field("test", "label").tolist() == [0, 1]


@containers
def test_s3dis_rooms(tmp_path, kind):
    source = packed(sets.write_rooms(tmp_path / "set"), kind)
    data = PointCloudDataModule(train=source, val=source, splits={"train": None, "val": "Area_5"})
    assert [name[-15:] for name in data.field("train", "name")] == sets.ROOMS[:2] and data.feature_names == COLOURS
    stored = np.concatenate([sets.room_object(2, number) for number in range(4)])
    assert_follow(data.batch("val", [0]), stored[:, :3], np.repeat(list(sets.OBJECTS.values()), 5), stored[:, 3:])


def test_s3dis_blocks_by_area_and_by_room(tmp_path):
    stored, labels = sets.write_blocks(tmp_path)
    data = PointCloudDataModule(train=tmp_path, val=tmp_path, splits={"train": None, "val": "Area_5"})
    batch = data.batch("val", range(4))
    assert len(data.dataset("train")) == 8 and data.feature_names[:3] == COLOURS
    numbers = [int(name.split("_")[-2]) for name in batch["name"]]
    assert sorted(numbers) == [8, 9, 10, 11]
    for place, number in enumerate(numbers):
        assert_follow(batch, stored[number, :, :3], labels[number], stored[number, :, 3:], place)
    data = PointCloudDataModule(train=tmp_path, val_fraction=0.3)
    assert not set(data.field("train", "folder")) & set(data.field("val", "folder"))


def test_shapenet_part_in_hdf5(tmp_path):
    stored = np.stack([sets.part(0), sets.part(1)])
    file = write_hdf5(tmp_path / "a.h5", data=stored[..., :3], label=[[3], [5]], pid=stored[..., 6].astype("u1"))
    batch = PointCloudDataModule(train=file).batch("train", [1])
    assert batch["label"].tolist() == [5]
    assert_follow(batch, stored[1, :, :3], stored[1, :, 6])


def test_real_parts_and_a_real_compressed_scan(real_data):
    root = real_data / "shapes/shapenet_part"
    batch = PointCloudDataModule(train=root, splits={"train": None}).batch("train", range(4))
    for place, name in enumerate(batch["name"]):
        stored = np.loadtxt(root / f"{name}.txt")
        assert_follow(batch, stored[:, :3], stored[:, 6], place=place)
    body = (real_data / "shapes/pcl/samp41-utm-ground.pcd").read_bytes().partition(b"binary_compressed\n")[2]
    packed_size, size = struct.unpack_from("<II", body)
    stored = np.frombuffer(imagecodecs.lzf_decode(body[8 : 8 + packed_size], out=size), "<f4").reshape(3, -1).T
    batch = PointCloudDataModule(train=real_data / "shapes/pcl", points=5602).batch("train", [0])
    assert np.array_equal(batch["points"][0] + batch["origin"], stored[batch["point_index"][0]])
