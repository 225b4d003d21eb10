"""Labels, features and stored rows follow their points, in every form."""

import numpy as np
import pytest

from feedline import ConfigError, DataError
from feedline.datamodules import PointCloudDataModule
from support.labelled_clouds import COLOURS, columns, pcd, ply, saved, text
from support.point_values import ROWS, assert_follow, module, untidy
from support.shapes import box, write

NAMES = list(ROWS.dtype.names)
FEATURES = ["intensity", *COLOURS]

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes")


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
