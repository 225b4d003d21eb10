"""Clouds and labels in the forms that other programs write: each is read right, or refused with its fix."""

from itertools import combinations

import numpy as np
import pytest

from feedline import ConfigError, DataError
from feedline.datamodules import PointCloudDataModule, VoxelDataModule
from feedline.errors import amount
from support import labelled_clouds as sets
from support.labelled_clouds import COLOURS, KITTI, columns, ply, saved, table, text
from support.shapes import write

ROWS = table(count=32)
POINTS = columns(ROWS, "xyz")
LABELS = np.arange(32) % 7 + 1


def served(source, **options):
    """The first cloud's values in their stored order, and the features' names."""
    data = PointCloudDataModule(train=source, **{"points": 32, "pack": False} | options)
    batch = data.batch("train", [0])
    order = batch["point_index"][0].argsort()
    values = {key: batch[key][0][order].numpy() for key in ("points", "features", "point_label") if key in batch}
    return values | {"names": data.feature_names}


@pytest.mark.parametrize(
    ("header", "separator"),
    [
        *((f"//X{each}Y{each}Z{each}Return Number{each}Classification{each}Point ID", each) for each in ",;\t"),
        ('x y z "Return Number" classification "Point ID"', " "),
    ],
)
def test_names_with_spaces_keep_their_columns(tmp_path, header, separator):
    cloud = served(write(tmp_path / "a.xyz", f"{header}\n{separator.join('456127')}"), points=1)
    assert cloud["point_label"].tolist() == [2] and cloud["features"].tolist() == [[1, 7]]
    assert cloud["names"] == ["return number", "point id"]


@pytest.mark.parametrize("header", ["x y z return number label", "x y z rgb label"])
def test_a_header_that_does_not_fit_gives_only_coordinates(tmp_path, header):
    fields = [*"xyz", "a", "label"] if "return" in header else [*"xyz", "a", "b", "label"]
    file = write(tmp_path / "a.xyz", f"{header}\n4 5 6 {'1 ' * (len(fields) - 4)}2")
    with pytest.raises(DataError, match=r"'label' could be any. Name all columns in fields"):
        served(file)
    assert served(file, points=1, fields=fields)["point_label"].tolist() == [2]
    assert served(file, points=1, features=[], columns={"point_label": None})["points"].tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("header", ["", "x y z column_4\n"])
def test_a_word_among_numbers_is_refused_where_it_would_be_served(tmp_path, header):
    file = write(tmp_path / "a.xyz", f"{header}1 2 3 4\n5 6 7 high\n")
    with pytest.raises(DataError, match="'column_4' of point 1 is a word"):
        served(file)
    assert served(file, points=2, features=[])["points"].tolist() == [[1, 2, 3], [5, 6, 7]]


@pytest.mark.parametrize(
    ("kind", "number", "colour"),
    [
        ("F", "4.2108e+06", [128, 128, 224]),  # 0x4A8080E0
        ("F", "4210800", [128, 128, 224]),
        ("F", "2.3418052e-38", [255, 0, 0]),
        ("F", "4278256131", [1, 2, 3]),
        ("U", "4210800", [64, 64, 112]),
    ],
)
def test_packed_colours_in_text_follow_their_type(tmp_path, kind, number, colour):
    file = write(tmp_path / "a.pcd", f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F {kind}\nDATA ascii\n1 2 3 {number}")
    assert served(file, points=1)["features"].tolist() == [colour]


@pytest.mark.parametrize("kind", [PointCloudDataModule, VoxelDataModule])
def test_an_area_without_a_source_is_not_trained_on(tmp_path, kind):
    with pytest.raises(ConfigError, match="Give val= the same source"):
        kind(train=tmp_path, splits={"train": None, "val": "Area_5"})


def scan_with(folder, scan, name, labels):
    write(folder / scan, columns(ROWS, KITTI).tobytes())
    write(folder / name, labels.tobytes())
    return folder


@pytest.mark.parametrize("dtype", ["u1", "<i4", "<i8", "<f4", "<f8"])
def test_bare_labels_are_served_as_stored(tmp_path, dtype):
    labels = (LABELS - 2).astype(dtype)
    assert np.array_equal(served(scan_with(tmp_path, "a.bin", "a.label", labels), fields=KITTI)["point_label"], labels)


def test_only_instances_are_taken_off_labels(tmp_path):
    large = (LABELS + 2**16).astype("<u4")
    kitti = scan_with(tmp_path / "kitti", "velodyne/a.bin", "labels/a.label", large)
    assert np.array_equal(served(kitti, fields=KITTI)["point_label"], LABELS)
    other = scan_with(tmp_path / "other", "a.bin", "a.seg", large)
    assert np.array_equal(served(other, fields=KITTI)["point_label"], large)
    with pytest.raises(DataError, match="upper half may number an instance"):
        served(scan_with(tmp_path / "unknown", "a.bin", "a.label", large), fields=KITTI)


@pytest.mark.parametrize(
    ("scan", "name", "labels"),
    [
        ("points/a.bin", "semantic_mask/a.bin", np.zeros(16, "<i8")),
        ("velodyne/a.bin", "labels/a.label", LABELS[:8].astype("<u4")),
        ("a.bin", "a.labels", LABELS[:16].astype("<i8")),
        ("a.bin", "a.labels", LABELS.repeat(2).astype("<i4")),
        ("a.bin", "a.seg", np.frombuffer(b"1\n" * 16, "u1")),
    ],
)
def test_labels_of_another_length_do_not_pass_for_another_type(tmp_path, scan, name, labels):
    with pytest.raises(DataError, match=r"not a label for each of the cloud's 32 points. Check that fields"):
        served(scan_with(tmp_path, scan, name, labels), fields=KITTI)


def test_features_that_float32_spoils_are_not_served(tmp_path):
    steps = np.arange(32)
    rows = np.column_stack([POINTS, 3.2e8 + steps / 100, 2**25 + steps, steps / 7])
    file = write(tmp_path / "a.xyz", "x y z gps_time id range\n" + text(rows))
    with pytest.warns(UserWarning, match="leave out 'gps_time', 'id'"):
        assert served(file)["names"] == ["range"]
    with pytest.raises(DataError, match="float32 cannot tell the values of its 'id' apart"):
        served(file, features=["id"])


@pytest.mark.parametrize("name", ["sem_label", "semantic_label", "class_id"])
def test_annotations_are_no_features(tmp_path, name):
    file = write(tmp_path / "a.xyz", f"x y z {name} instance_id gt height\n0 0 0 1 2 3 4")
    cloud = served(file, points=1)
    assert cloud["point_label"].tolist() == [1] and cloud["names"] == ["height"]
    assert served(file, points=1, features=["instance_id"])["features"].tolist() == [[2]]


def test_pointcepts_arrays_are_one_cloud(tmp_path):
    arrays = {"coord": POINTS, "color": columns(ROWS, COLOURS), "segment20": LABELS, "segment200": LABELS + 9}
    for scene in ("train/scene0", "val/scene1"):
        for name, array in (arrays | {"normal": np.tile([0.0, 1, 0], (32, 1))}).items():
            write(tmp_path / scene / f"{name}.npy", saved(np.save, array))
    cloud = served(tmp_path, normals=True)
    assert np.array_equal(cloud["points"], POINTS) and np.array_equal(cloud["features"], arrays["color"])
    assert np.array_equal(cloud["point_label"], LABELS)
    assert len(PointCloudDataModule(train=tmp_path).dataset("train")) == 1


@pytest.mark.filterwarnings("error:.*is not read")
@pytest.mark.parametrize("suffix", ["txt", "asc", "csv"])
def test_text_with_a_header_is_a_cloud_and_keeps_its_split(tmp_path, suffix):
    content = "//X,Y,Z,Classification\n" + text(np.column_stack([POINTS, LABELS]), ",")
    files = [write(tmp_path / f"{name}/{split}/a.{suffix}", content) for name in "ab" for split in ("train", "test")]
    for source in (tmp_path, files[0].parent, files[0]):
        assert np.array_equal(served(source)["point_label"], LABELS)
    data = PointCloudDataModule(train=tmp_path)
    assert list(data.field("train", "name")) == ["a/train/a", "b/train/a"] and data.classes == ["a", "b"]


@pytest.mark.parametrize(("name", "fix"), [("a.txt", "name its columns with"), ("a.las", "Convert it to PLY")])
def test_files_that_are_not_read_name_the_fix(tmp_path, name, fix):
    for source in (write(tmp_path / name, text(POINTS)), tmp_path):
        with pytest.raises(DataError, match=fix):
            served(source)


def test_scannets_labelled_mesh_stands_for_its_scene(tmp_path):
    write(tmp_path / "scene0000_00/scene0000_00_vh_clean_2.ply", ply(ROWS[["x", "y", "z"]]))
    write(tmp_path / "scene0000_00/scene0000_00_vh_clean_2.labels.ply", ply(ROWS))
    assert np.array_equal(served(tmp_path)["point_label"], ROWS["label"])
    assert not PointCloudDataModule(train=tmp_path).classes


def test_s3dis_has_a_zero_byte_for_a_space(tmp_path):
    write(tmp_path / "hallway_6/Annotations/ceiling_1.txt", "1 2 3 4 5 6\n22.350 6.692 3.048 185\x00187 182\n")
    assert served(tmp_path, points=2)["features"].tolist() == [[4, 5, 6], [185, 187, 182]]


def test_the_pack_of_scans_is_announced_with_its_size(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("feedline.storage.cache.policy.rank_zero_info", said.append)
    data = PointCloudDataModule(train=sets.write_scans(tmp_path / "set"), fields=KITTI, cache_dir=tmp_path / "cache")
    data.setup()
    size = sum(file.stat().st_size for file in tmp_path.rglob("*.rows") if file.stem != "feature_names")
    assert said[0].startswith(f"Feedline: keeping {amount(size)} ")


def test_previews_tell_labels_apart_and_show_stored_colours(tmp_path):
    rows = ROWS.copy()
    rows["label"] = np.resize([0, 10, 15, 26, 44, 70, 99, 252], 32)
    data = PointCloudDataModule(train=write(tmp_path / "a.ply", ply(rows)), points=32, up="z")
    batch = data.batch("train", [0])
    media = data.preview(batch)
    colours = np.unique(media["cloud_0"].colors, axis=0).astype(int)
    assert len(colours) == 8 and min(abs(one - other).max() for one, other in combinations(colours, 2)) >= 60
    legend = media["image"].pixels[:, media["colours"].pixels.shape[1] :].reshape(3, -1).T
    assert all((legend == colour).all(axis=1).any() for colour in colours)
    del batch["point_label"]
    assert np.array_equal(data.preview(batch)["cloud_0"].colors, batch["features"][0, :, 1:])
