"""Labels, features and stored rows follow their points, in every form."""

import shutil
import struct
import tarfile

import imagecodecs
import numpy as np
import pytest
import torch
import yaml

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.codecs.pcd import decode_pcd
from feedline.datamodules import PointCloudDataModule, VoxelDataModule
from support import labelled_clouds as sets
from support.labelled_clouds import COLOURS, KITTI, columns, pcd, ply, saved, table, text
from support.shapes import box, write, write_hdf5

ROWS = table()
NAMES = list(ROWS.dtype.names)
FEATURES = ["intensity", *COLOURS]

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes")


def module(folder, name, content, **options):
    return PointCloudDataModule(train=write(folder / "set" / name, content).parent, **{"points": 50} | options)


def assert_follow(batch, points, labels=None, features=None, place=0):
    rows = batch["point_index"][place].numpy()
    assert np.array_equal(batch["points"][place], points[rows].astype(np.float32))
    for key, stored, dtype in (("point_label", labels, torch.int64), ("features", features, torch.float32)):
        assert (key in batch) == (stored is not None)
        if stored is not None:
            assert batch[key].dtype == dtype and np.array_equal(batch[key][place], stored[rows])


def untidy(content):
    return b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n\r\n")


FORMS = {
    **{f"{form}.pcd": lambda rows, form=form: pcd(rows, form) for form in ("ascii", "binary", "binary_compressed")},
    "untidy.pcd": lambda rows: untidy(pcd(rows, "ascii")),
    "text.ply": ply,
    "untidy.ply": lambda rows: untidy(ply(rows)),
    "little.ply": lambda rows: ply(rows, "<"),
    "big.ply": lambda rows: ply(rows, ">"),
    "header.xyz": lambda rows: "//" + ",".join(NAMES).title() + "\n" + text(rows, ","),
    "records.npy": lambda rows: saved(np.save, rows),
    "fields.npy": lambda rows: saved(np.save, columns(rows, NAMES)),
    "fields.bin": lambda rows: columns(rows, NAMES).tobytes(),
    "fields.txt": lambda rows: untidy(text(rows).encode()),
    "a.npz": lambda rows: saved(
        np.savez,
        points=columns(rows, "xyz"),
        labels=rows["label"],
        rgb=columns(rows, COLOURS),
        intensity=rows["intensity"],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_values_follow_the_measured_points(tmp_path, name):
    rows = ROWS.copy()
    for axis in "xyz":
        rows[axis][[0, 7]] = np.nan
    data = module(tmp_path, name, FORMS[name](rows), fields=NAMES if name.startswith("fields") else None)
    assert sorted(data.feature_names) == sorted(FEATURES)
    for augment in (False, True):
        batch = data.batch("train", [0], augment)
        assert_follow(batch, columns(rows, "xyz"), rows["label"], columns(rows, data.feature_names))
        assert set(batch["point_index"][0].tolist()) == set(range(30)) - {0, 7}


def test_features_and_labels_are_chosen_by_name(tmp_path):
    points, content = columns(ROWS, "xyz"), ply(ROWS)
    batch = module(tmp_path, "a.ply", content, features=["blue", "intensity"], columns={"point_label": "red"}).batch(
        "train", [0]
    )
    assert_follow(batch, points, ROWS["red"], columns(ROWS, ["blue", "intensity"]))
    assert_follow(
        module(tmp_path, "a.ply", content, features=[], columns={"point_label": None}).batch("train", [0]), points
    )
    assert module(tmp_path, "a.ply", content, columns={"point_label": None}).feature_names == FEATURES
    with pytest.raises(DataError, match=r"'kind', which .*a.ply lacks"):
        module(tmp_path, "a.ply", content, columns={"point_label": "kind"}).setup()
    with pytest.raises(ConfigError, match="'x', 'y' and 'z'"):
        PointCloudDataModule(train=tmp_path, fields=["x", "y"])


def test_unnamed_columns_of_text_are_features_however_many(tmp_path):
    stored = np.arange(40.0).reshape(2, 20)
    batch = module(tmp_path, "a.xyz", text(stored).replace("39.0", "nan")).batch("train", [0])
    stored[1, 19] = np.nan
    np.testing.assert_array_equal(batch["features"][0], stored[batch["point_index"][0], 3:])


def test_inspect_does_without_a_split_that_is_absent(tmp_path, capsys):
    root = sets.write_parts(tmp_path / "set")
    write(root / "train_test_split/shuffled_val_file_list.json", '["shape_data/01/absent"]')
    assert main(["inspect", str(root)]) == 0
    assert "The 'val' split is not used" in capsys.readouterr().out


def test_shapes_that_differ_in_their_fields(tmp_path):
    write(tmp_path / "set/a.ply", ply(ROWS))
    fewer = ROWS[["x", "y", "z", "blue", "red", "label"]]
    with pytest.warns(UserWarning, match=r"leave out 'intensity', 'green'.*b.ply"):
        batch = module(tmp_path, "b.ply", ply(fewer)).batch("train", [1])
    assert_follow(batch, columns(ROWS, "xyz"), ROWS["label"], columns(ROWS, ["red", "blue"]))
    with pytest.raises(DataError, match=r"c.off has no labels for its points"):
        module(tmp_path, "c.off", box(0), features=[]).setup()
    batch = PointCloudDataModule(predict=tmp_path / "set", features=[]).batch("predict", [0, 2])
    assert "point_label" not in batch and (batch["point_index"] >= 0).sum(1).tolist() == [1024, 0]


def test_evaluation_takes_the_features_of_training_and_of_its_checkpoint(tmp_path):
    other = write(tmp_path / "other/a.ply", ply(ROWS[NAMES[::-1]])).parent
    trained = module(tmp_path, "a.ply", ply(ROWS), val=other)
    loaded = PointCloudDataModule(val=other)
    batches = [trained.batch("val", [0])]
    trained.setup("fit")
    loaded.load_state_dict(trained.state_dict())
    for batch in (*batches, loaded.batch("val", [0])):
        assert_follow(batch, columns(ROWS, "xyz"), ROWS["label"], columns(ROWS, FEATURES))


@pytest.mark.parametrize("owner", ["vertex", "face"])
def test_a_meshes_points_take_the_label_of_their_corner_or_face(tmp_path, owner):
    corners = np.array([[9, 9, 9], [0, 0, 0], [2, 0, 0], [1, 3**0.5, 0], [0, 0, 5], [1, 0, 5], [1, 1, 5], [0, 1, 5]])
    label = {owner: "property uchar label\n"}
    header = "ply\nformat ascii 1.0\nelement vertex 8\n" + "".join(f"property double {axis}\n" for axis in "xyz")
    header += (
        f"{label.get('vertex', '')}element face 2\nproperty list uchar int vertex_indices\n{label.get('face', '')}"
    )
    if owner == "vertex":
        body = text(np.column_stack([corners, range(10, 18)])) + "4 4 5 6 7\n3 1 2 3\n"
    else:
        body = text(corners) + "4 4 5 6 7 200\n3 1 2 3 100\n"
    batch = module(tmp_path, "a.ply", f"{header}end_header\n{body}", unit_ball=False).batch("train", [0])
    points, rows, labels = (batch[key][0].numpy() for key in ("points", "point_index", "point_label"))
    flat = points[:, 2] == 0
    assert 0 < flat.sum() < 50
    assert np.array_equal(rows[flat], np.linalg.norm(points[flat, None] - corners, axis=2).argmin(1))
    assert np.array_equal(labels, rows + 10 if owner == "vertex" else np.where(flat, 100, 200))


@pytest.mark.parametrize("name", ["a.xyz", "a.ply", "a.pcd"])
def test_map_coordinates_keep_their_precision(tmp_path, name):
    stored = np.random.default_rng(0).uniform(0, 900, (30, 3)) + np.array([513_000, 5_403_000, 200])
    header = {"a.ply": ply(ROWS[["x", "y", "z"]]).partition(b"end_header")[0].decode() + "end_header\n"}
    header["a.pcd"] = "FIELDS x y z\nDATA ascii\n"
    write(tmp_path / "set/near.xyz", "1 2 3")
    batch = module(tmp_path, name, header.get(name, "") + text(stored)).batch("train", [0, 1])
    restored = batch["points"] + batch["origin"][:, None]
    np.testing.assert_allclose(restored[0], stored[batch["point_index"][0]], atol=1e-4, rtol=0)
    assert batch["origin"][1].tolist() == [0, 0, 0] and restored[1, 0].tolist() == [1, 2, 3]


def test_a_far_cloud_that_must_stay_is_refused_if_float32_spoils_it(tmp_path):
    with pytest.raises(DataError, match="float32 moves its points"):
        module(tmp_path, "a.xyz", "0 5400000.01 0\n0 5400000.21 0", recentre=False).setup()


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


def test_lzf_equals_another_decoders():
    stored = np.random.default_rng(0).integers(3, size=(3, 500)).repeat(8, 1).astype("<f4")
    stored[2] = 1
    content = imagecodecs.lzf_encode(stored.tobytes())
    header = b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 4000\nDATA binary_compressed\n"
    cloud = decode_pcd(header + struct.pack("<II", len(content), stored.nbytes) + content)
    assert len(content) < stored.nbytes / 4 and np.array_equal(cloud.points, stored.T)


COMPRESSED = pcd(ROWS, "binary_compressed")
HUGE = b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS %d\nDATA binary_compressed\n"
BAD = [
    ("a.pcd", pcd(ROWS, "binary")[:-1], "cut short"),
    ("a.pcd", pcd(ROWS, "binary").replace(b"POINTS 30", b"POINTS 99999999999"), "cut short"),
    ("a.pcd", COMPRESSED[:-20], "cut short"),
    ("a.pcd", COMPRESSED.replace(b"POINTS 30", b"POINTS 29"), "says that it unpacks"),
    ("a.pcd", HUGE % 10**8 + struct.pack("<II", 4, 12 * 10**8) + bytes(4), "do not hold 100,000,000 points"),
    ("a.pcd", HUGE % (3 * 10**8) + struct.pack("<II", 4, 36 * 10**8) + bytes(4), "limit"),
    ("a.pcd", HUGE % 1 + struct.pack("<II", 2, 12) + b"\x20\x05", "damaged"),
    ("a.pcd", "FIELDS x y z f\nCOUNT 1 1 1 9999999999\nDATA ascii\n1 2 3 4", "limit"),
    ("a.xyz", "x y z label\n1 2 3 0.5", "0.5, and no whole number"),
    ("a.xyz", "x y z label\n1 2 3 wall", "is a word"),
    ("a.xyz", "x y z label class\n1 2 3 0 1", "'label', 'class' could each be"),
    ("a.xyz", "nan nan nan", "every point"),
    ("a.ply", ply(ROWS).replace(b"ushort", b"word"), "header has the line"),
    ("a.ply", ply(ROWS).replace(b"property uchar red\n", b""), "row 0 of 'vertex'"),
    ("a.bin", bytes(20), "20 bytes are no whole points"),
    ("a.npy", saved(np.save, np.ones((2, 5))), "5 columns, and fields names 4"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        module(tmp_path, name, content, fields=KITTI if name in ("a.bin", "a.npy") else None).setup()


def test_previews_colour_points_by_label(tmp_path):
    data = PointCloudDataModule(train=sets.write_parts(tmp_path), up="y")
    batch = data.batch("train", [0])
    media = data.preview(batch)
    pairs = np.unique(np.column_stack([batch["point_label"][0], media["cloud_0"].colors]), axis=0)
    assert len(pairs) == len(np.unique(pairs[:, 1:], axis=0)) == 2
    drawn = media["image"].pixels[:, :160].reshape(3, -1).T.astype(int)
    assert all(abs(drawn - colour).max(axis=1).min() < 25 for colour in pairs[:, 1:])


@pytest.mark.parametrize(
    ("write_set", "features"),
    [
        (sets.write_parts, 0),
        (sets.write_rooms, 3),
        (sets.write_scans, 1),
        (sets.write_blocks, 6),
        (lambda root: [write(root / f"{number}.ply", ply(table(number))) for number in range(3)], 4),
    ],
)
@pytest.mark.sampled(3)
def test_inspect_reports_labels_and_fields(tmp_path, capsys, write_set, features):
    write_set(tmp_path / "set")
    assert main(["inspect", str(tmp_path / "set")]) == 0
    printed = capsys.readouterr().out
    model = yaml.safe_load(printed)["model"]
    assert "point labels: " in printed and ("features: " in printed) == bool(features)
    assert model["class_path"].endswith("PointNetSegmenter") and model["init_args"]["feature_count"] == features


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
