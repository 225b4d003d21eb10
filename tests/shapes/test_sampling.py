"""Which points a batch holds."""

import io

import numpy as np
import pytest
import torch
import trimesh
from scipy import stats

from feedline import ConfigError, DataError
from feedline.datamodules import PointCloudDataModule
from support.shapes import box, clouds, write, write_hdf5_set, write_modelnet

(POINTS,), (NORMALS,) = clouds(1)


def one(tmp_path, name, content, **options):
    return PointCloudDataModule(train=write(tmp_path / name / name, content).parent, **options)


def table(values, separator=" "):
    return "".join(separator.join(f"{value:.9g}" for value in row) + "\n" for row in values)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def assert_density_is_trimeshs(data, index, file):
    mesh = trimesh.load(file, process=False)
    ours = torch.cat([data.batch("train", [index] * 20, augment=True)["points"]]).flatten(0, 1).numpy()
    theirs = trimesh.sample.sample_surface(mesh, len(ours), seed=1)[0]
    edges = [np.linspace(low - 1e-3, high + 2e-3, 7) for low, high in mesh.bounds.T]
    counts = np.array([np.histogramdd(points, edges)[0].ravel() for points in (ours, theirs)])
    assert counts[0].sum() == len(ours)
    assert stats.chi2_contingency(counts[:, counts.sum(0) >= 10]).pvalue > 1e-5


def test_the_density_on_faces_of_very_different_sizes_is_trimeshs(tmp_path):
    random = np.random.default_rng(0)
    corners = random.uniform(-1, 1, (200, 1, 3)) + random.normal(size=(200, 3, 3)) * random.lognormal(
        -2, 1, (200, 1, 1)
    )
    soup = trimesh.Trimesh(corners.reshape(-1, 3), [*np.arange(600).reshape(-1, 3), (0, 0, 1)], process=False)
    data = one(tmp_path, "a.off", soup.export(file_type="off"), unit_ball=False)
    assert_density_is_trimeshs(data, 0, tmp_path / "a.off/a.off")


@pytest.mark.slow
def test_the_density_on_real_meshes_is_trimeshs(real_data):
    data = PointCloudDataModule(train=real_data / "shapes/psb", unit_ball=False)
    assert data.classes == ["chair", "sofa", "table"] and np.bincount(data.field("train", "label")).tolist() == [
        44,
        15,
        69,
    ]
    for index, name in enumerate(data.field("train", "name")):
        assert_density_is_trimeshs(data, index, real_data / f"shapes/psb/{name}.off")


def test_a_mesh_lies_in_the_unit_ball_with_its_faces_normals(tmp_path):
    far = trimesh.creation.box((2, 4, 4)).apply_translation((5e6, 0, 0)).export(file_type="off")
    batch = one(tmp_path, "a.off", far, normals=True, points=500).batch("train", [0])
    points, normals = batch["points"][0] * 3 / torch.tensor([1, 2, 2]), batch["normals"][0]
    assert list(batch) == ["index", "points", "normals", "name"] and points.dtype == normals.dtype == torch.float32
    torch.testing.assert_close((points * normals).sum(1), torch.ones(500))
    assert len(normals.unique(dim=0)) == 6 and points.abs().max() < 1 + 1e-6


@pytest.mark.parametrize("count", [1, 25, 40, 100])
def test_a_cloud_repeats_no_point_before_it_has_given_all(tmp_path, count):
    data = one(tmp_path, "a.npy", saved(np.save, np.hstack([POINTS, NORMALS])), points=count, normals=True)
    batch, totals = data.batch("train", [0] * 400, augment=True), np.zeros(40)
    for points, normals in zip(batch["points"].numpy(), batch["normals"].numpy(), strict=True):
        picks = (points[:, None] == POINTS).all(2).nonzero()[1]
        assert (
            len(picks) == count and np.ptp(np.bincount(picks, minlength=40)) <= 1 and (normals == NORMALS[picks]).all()
        )
        totals[picks[-1]] += 1
    assert stats.chisquare(totals).pvalue > 1e-3


def test_a_cloud_is_put_in_the_unit_ball_on_request(tmp_path):
    points = one(tmp_path, "a.xyz", table(POINTS * 50 + 900), points=40, unit_ball=True).batch("train", [0])["points"][
        0
    ]
    assert points.norm(dim=1).max() == pytest.approx(1) and (points.amin(0) + points.amax(0)).abs().max() < 1e-6


PLY = "ply\nformat ascii 1.0\nelement vertex 40\n{}end_header\n"
WITH_NORMALS = {
    "a.xyz": table(np.hstack([POINTS, NORMALS]), ","),
    "named.xyz": "nx ny nz red x y z\n" + table(np.hstack([3 * NORMALS, POINTS[:, :1], POINTS])),
    "a.pcd": "FIELDS x y z rgb normal_x normal_y normal_z\nDATA ascii\n"
    + table(np.hstack([POINTS, POINTS[:, :1], NORMALS])),
    "a.ply": PLY.format("".join(f"property float {name}\n" for name in ["x", "y", "z", "nx", "ny", "nz"]))
    + table(np.hstack([POINTS, NORMALS])),
    "a.obj": "".join(f"vn {table([normal])}v {table([point])}" for point, normal in zip(POINTS, NORMALS, strict=True)),
    "a.npz": saved(np.savez, points=POINTS, normals=NORMALS),
}


@pytest.mark.parametrize("name", WITH_NORMALS)
def test_stored_normals_stay_with_their_points(tmp_path, name):
    batch = one(tmp_path, name, WITH_NORMALS[name], points=40, normals=True).batch("train", [0])
    picks = (batch["points"][0].numpy()[:, None] == POINTS).all(2).nonzero()[1]
    np.testing.assert_allclose(batch["normals"][0], NORMALS[picks], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xyz", table(POINTS), "stores no normals"),
        ("a.xyz", table(np.hstack([POINTS, abs(POINTS)])), "no unit vectors"),
        ("a.xyz", "x y z r g b\n" + table(np.hstack([POINTS, NORMALS])), "stores no normals"),
        ("a.xyz", "1 2 3 0 0 1\n1 2 4 nan 0 0\n", "normal of point 1 is NaN"),
        ("a.xyz", "", "empty"),
        ("a.npy", saved(np.save, np.empty((0, 3))), "empty"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 1 1\n2 2 2\n3 0 1 2\n", "no area"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_bad_shapes_are_named_and_skipped_only_on_request(tmp_path, name, content, message):
    write(tmp_path / name / "good.off", box(0))
    with pytest.raises(DataError, match=f"{name}: .*{message}.*on_error='skip'"):
        one(tmp_path, name, content, normals=True).setup()
    with pytest.warns(UserWarning, match=name):
        assert one(tmp_path, name, content, normals=True, on_error="skip").field("train", "name").tolist() == ["good"]


def before_and_after(tmp_path, **options):
    """Augmenting changes no pick of a point."""
    modules = (
        PointCloudDataModule(train=write_hdf5_set(tmp_path), points=30, normals=True, **each) for each in ({}, options)
    )
    return [data.batch("train", [0] * 300, augment=True) for data in modules]


@pytest.mark.parametrize(("up", "rotate", "degrees"), [("x", True, 180), ("y", 30, 30), ("z", True, 180)])
def test_shapes_and_normals_turn_about_up_alone(tmp_path, up, rotate, degrees):
    before, after = before_and_after(tmp_path, rotate=rotate, up=up)
    axis = "xyz".index(up)
    turns = torch.linalg.lstsq(before["points"], after["points"]).solution
    torch.testing.assert_close(before["normals"] @ turns, after["normals"], atol=1e-5, rtol=0)
    torch.testing.assert_close(turns.det(), torch.ones(300), atol=1e-5, rtol=0)
    assert torch.equal(before["points"][..., axis], after["points"][..., axis])
    angles = torch.atan2(turns[:, axis - 1, axis - 2], turns[:, axis - 1, axis - 1]).rad2deg()
    assert stats.kstest(angles, stats.uniform(-degrees, 2 * degrees).cdf).pvalue > 1e-3


def test_rescaling_and_jitter_follow_their_distributions_and_leave_normals(tmp_path):
    before, after = before_and_after(tmp_path, rescale=(0.5, 2))
    factors = (after["points"] / before["points"]).flatten(1)
    assert factors.std(1).max() < 1e-6 and stats.kstest(factors[:, 0], stats.uniform(0.5, 1.5).cdf).pvalue > 1e-3
    jittered = before_and_after(tmp_path, jitter=0.02)[1]
    assert stats.kstest((jittered["points"] - before["points"]).ravel(), stats.norm(0, 0.02).cdf).pvalue > 1e-3
    assert torch.equal(before["normals"], after["normals"]) and torch.equal(before["normals"], jittered["normals"])


def test_training_draws_anew_and_evaluation_does_not(tmp_path):
    def points(augment=False, pass_number=0, **options):
        data = PointCloudDataModule(train=write_modelnet(tmp_path), **options)
        return data.batch("train", [3], augment, pass_number=pass_number)["points"]

    assert torch.equal(points(), points(seed=4, rotate=True, up="z", jitter=0.1, rescale=(2, 3)))
    assert not torch.equal(points(), points(split_seed=1)) and not torch.equal(points(True), points(True, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotate": True}, "up='z' for ModelNet"),
        ({"rotate": -5, "up": "y"}, "rotate"),
        ({"up": "Z"}, "up must be one of"),
        ({"jitter": True}, "standard deviation"),
        ({"rescale": (2, 1)}, "rescale"),
        ({"points": 0}, "points"),
        ({"points": 10**9}, "limit"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigError, match=message):
        PointCloudDataModule(train="shapes", **options)
