import gzip
import io
import struct

import numpy as np
import pytest
import torch

from feedline import ConfigError, DataError
from feedline.datamodules import VoxelDataModule

POINTS = np.array([[0.5, -1.25, 2], [3, 4.5, -5], [0, 0, 1.5]])
ROWS = ["0.5 -1.25 2", "3 4.5 -5", "0 0 1.5"]
PCD = "# .PCD v0.7\nVERSION 0.7\nFIELDS {}\nCOUNT {}\nPOINTS 3\nDATA ascii\n"
PLY = "ply\nformat {} 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\n{}end_header\n"
# Two squares at right angles, of areas 1 and 3.
CORNERS = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (1, 0, 3), (0, 0, 3)]
TRIANGLES = [(0, 1, 2), (0, 2, 3), (0, 1, 4), (0, 4, 5)]
VERTEX_LINES = "".join("{} {} {}\n".format(*corner) for corner in CORNERS)
FACE_LINES = "".join("3 {} {} {}\n".format(*face) for face in TRIANGLES)
FACES = "element face 4\nproperty list uchar int vertex_indices\n"
OFF = f"OFF\n6 4 0\n{VERTEX_LINES}{FACE_LINES}"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def shape(tmp_path, name, content, **options):
    (tmp_path / "shapes").mkdir(exist_ok=True)
    (tmp_path / "shapes" / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return VoxelDataModule(test=tmp_path / "shapes", **options).dataset("test")


def surface(split):
    return split.dataset.pack.columns["surface"].of(0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xyz", "\n".join(ROWS)),
        ("a.XYZ", "\ufeff" + " \r\n\r\n".join(ROWS).replace(" ", "\t")),
        ("a.xyz", "\n".join(ROWS).encode("utf-16")),
        ("a.xyz", "Scan 12 of the hall\n//X,Y,Z,R\n" + "".join(row.replace(" ", ", ") + ",9\n" for row in ROWS)),
        ("a.xyz", "id;z;y;x\n" + "".join("7;" + ";".join(row.split()[::-1]).replace(".", ",") + "\n" for row in ROWS)),
        ("a.xyz", "# id x y z\n" + "".join(f"7 {row}\n" for row in ROWS)),
        ("a.xyz", ",x,y,z\n" + "".join(f"7 {row}\n" for row in ROWS).replace(" ", ",")),
        ("a.xyz", "3\n" + "\n".join(ROWS).replace(".", ",")),
        ("a.pcd", PCD.format("x y z", "1 1 1") + "\n".join(ROWS)),
        ("a.pcd", PCD.format("normal x y z", "2 1 1 1") + "".join(f"8 8 {row}\r\n" for row in ROWS)),
        ("a.ply", PLY.format("ascii", 3, "") + "\n".join(ROWS)),
        ("a.ply", PLY.format("binary_little_endian", 3, "").encode() + POINTS.astype("<f4").tobytes()),
        ("a.obj", "".join(f"v {row}\n" for row in ROWS)),
        ("a.npy", npy(np.asfortranarray(np.hstack([POINTS, POINTS])))),
    ],
    ids=lambda value: value if len(value) < 6 else "",
)
def test_point_files_keep_their_coordinates(tmp_path, name, content):
    split = shape(tmp_path, name, content, voxel_size=1)
    assert surface(split).tolist() == POINTS.tolist()
    assert split[0]["name"] == "a" and split[0]["target"].tolist() == [[0, -1, 2], [0, 0, 2], [3, 4, -5]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.off", OFF),
        ("a.off", OFF.replace("OFF\n", "OFF")),  # as in ModelNet
        ("a.OFF", "\ufeff" + OFF.replace("6 4 0", "# made by hand\n\n6 4 0").replace("\n", " \r\n")),
        ("a.off", f"OFF\n6 2 0\n{VERTEX_LINES}4 0 1 2 3\n4 0 1 4 5"),
        (
            "a.obj",
            b"# caf\xe9\nmtllib absent.mtl\n"
            + "".join(f"  v\t{line}\r\n" for line in VERTEX_LINES.splitlines()).encode()
            + b"v 9 9 9\nusemtl a\nf 1 2 3 4\no second\nusemtl b\nf 1 2 5\nf 1 5 6",
        ),
        ("a.ply", PLY.format("ascii", 6, FACES) + VERTEX_LINES + FACE_LINES),
        (
            "a.stl",
            bytes(80)
            + struct.pack("<I", 4)
            + b"".join(struct.pack("<12fH", 0, 0, 0, *np.ravel([CORNERS[n] for n in face]), 0) for face in TRIANGLES),
        ),
    ],
    ids=lambda value: value if len(value) < 6 else "",
)
def test_meshes_are_sampled_by_area_inside_the_unit_ball(tmp_path, name, content):
    points = surface(shape(tmp_path, name, content)) * np.linalg.norm([0.5, 0.5, 1.5]) + [0.5, 0.5, 1.5]
    on_small, on_large = abs(points[:, 2]) < 1e-5, abs(points[:, 1]) < 1e-5
    assert (on_small | on_large).all() and on_small.mean() == pytest.approx(0.25, abs=0.015)
    np.testing.assert_allclose([points.min(0), points.max(0)], [[0, 0, 0], [1, 1, 3]], atol=0.01)
    np.testing.assert_allclose(points[on_large].mean(0), [0.5, 0, 1.5], atol=0.03)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xyz", "", "empty"),
        ("a.xyz", "1 2\n3 4 5\n", "line 1"),
        ("a.xyz", "1 O.2 3\n4 5 6\n", "line 1"),
        ("a.xyz", "1 2 3\n4 five 6\n", "line 2 is '4 five 6'"),
        ("a.xyz", "1 2 3\n4 nan 6\n", "point 1 is NaN"),
        ("a.xyz", "1 2 3e9\n", "cells from the origin"),
        ("a.pcd", PCD.format("x y z", "1 1 1") + ROWS[0], "declares 3 points and holds 1"),
        ("a.pcd", PCD.format("x y z", "1 1 1").replace("ascii", "binary"), "TYPE and SIZE"),
        ("a.off", OFF[:-8], "cut short"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 1 1\n2 2 2\n3 0 1 2\n", "no area"),
        ("a.off", OFF.replace("1 0 3", "1 nan 3"), "NaN"),
        ("a.off", "not a mesh", "no readable OFF"),
        ("a.ply", PLY.format("ascii", 6, FACES) + VERTEX_LINES, "cut short"),
        ("a.stl", b"", "empty"),
        ("a.npy", npy(POINTS[:, :2]), r"\[N, 3\] points"),
        ("a.npy", npy(np.array([{}])), "Python objects"),
        ("a.npz", b"PK", "not a zip"),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_bad_shapes_are_named_and_skipped_only_on_request(tmp_path, name, content, message):
    shape(tmp_path, "good.xyz", ROWS[0])
    with pytest.raises(DataError, match=f"{name}: .*{message}.*on_error='skip'"):
        shape(tmp_path, name, content)
    with pytest.warns(UserWarning, match=name):
        assert [sample["name"] for sample in shape(tmp_path, name, content, on_error="skip")] == ["good"]


def dense(cells, side):
    grid = torch.zeros(side, side, side, dtype=torch.bool)
    grid[tuple((cells.long() + side // 2).T)] = True
    return grid


@pytest.mark.parametrize(
    "store",
    [lambda a: a, lambda a: a[:, None].astype(">f8"), lambda a: a[..., None] * np.uint8(255), np.asfortranarray],
)
@pytest.mark.parametrize("suffix", [".npy", ".npy.gz"])
def test_grids_keep_their_cells_or_are_max_pooled(tmp_path, store, suffix):
    grids = np.random.default_rng(0).random((3, 8, 8, 8)) < 0.05
    path = tmp_path / f"my.grids{suffix}"
    path.write_bytes((gzip.compress if suffix.endswith("gz") else bytes)(npy(store(grids))))
    for voxel_size, pool in ((None, 1), (0.5, 2)):
        batch = VoxelDataModule(test=path, voxel_size=voxel_size).batch("test", range(3))
        expected = torch.nn.functional.max_pool3d(torch.tensor(grids).float(), pool) > 0
        assert torch.equal(torch.stack([dense(cells, 8 // pool) for cells in batch["target"]]), expected)
    assert batch["name"] == ["my.grids_0", "my.grids_1", "my.grids_2"]


def test_bad_grids(tmp_path):
    for name, content, error, message in [
        ("cut.npy.gz", gzip.compress(npy(np.ones((9, 4, 4, 4))))[:-12], DataError, "cut.npy.gz"),
        ("cut.npy", npy(np.ones((9, 4, 4, 4)))[:-12], DataError, "cut short in grid 8"),
        ("soft.npy", npy(np.full((2, 4, 4, 4), 0.3)), DataError, "Threshold it"),
        ("cloud.npy", npy(POINTS), DataError, "give the folder"),
        ("coarse.npy", npy(np.ones((2, 2, 2, 2))), ConfigError, "finer than the cells"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(error, match=message):
            VoxelDataModule(train=tmp_path / name, voxel_size=0.5).setup()


def test_real_meshes_clouds_and_grids(real_data):
    folder = real_data / "shapes"
    data = VoxelDataModule(
        test={"meshes": folder / "psb", "clouds": folder / "pcn_partial"}, voxel_size=1 / 16, batch_size=200
    )
    (meshes,), (clouds,) = data.test_dataloader()
    assert len(meshes["name"]) == 128 and meshes["target"].values.float().norm(dim=1).max() < 16 + 0.87
    assert clouds["name"] == ["airplane", "car", "chair", "lamp"]
    for name, cells in zip(clouds["name"], clouds["target"], strict=True):
        points = np.loadtxt(folder / f"pcn_partial/{name}.pcd", np.float32, skiprows=11)
        assert cells.tolist() == np.unique(np.rint(points * 16), axis=0).tolist()
    with pytest.warns(UserWarning, match="Grid 0 of .*chair.npy.gz is empty"):
        chairs = VoxelDataModule(train=folder / "modelnet10_voxels/chair.npy.gz", unique=True, on_error="skip")
        assert len(chairs.dataset("train")) == 839
