import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
import yaml
from torch.utils.data import DataLoader

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.cli.demo import write_digits
from feedline.datamodules import VoxelDataModule
from feedline.datamodules.voxels.preview import GREY, ORANGE, render_cells
from support.wandb_runs import history

RANDOM = np.random.default_rng(0)
SURFACES = {name: RANDOM.uniform(-1, 1, (40, 3)).astype(np.float32) for name in ("a", "b c", "é.1")}


def cells(points):
    return frozenset(map(tuple, np.rint(points * 32).astype(int).tolist()))


def cell_set(rows):
    assert rows.dtype == torch.int32 and len(rows.unique(dim=0)) == len(rows)
    return frozenset(map(tuple, rows.tolist()))


def save(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def listed(batch):
    return {key: [item if isinstance(item, str) else item.tolist() for item in value] for key, value in batch.items()}


@pytest.fixture
def chair(tmp_path):
    """The published object layout."""
    for split in ("train", "test"):
        for name, points in SURFACES.items():
            save(
                tmp_path / f"data/chair/{split}/{name}.npz",
                surface=points,
                partial=points[:5],
                sdf_pos=np.full((2, 4), np.nan),
            )
        (tmp_path / f"data/chair/{split}.txt").write_bytes("\ufeffé.1 \r\n\r\na.npz\r\n\tb c".encode())
    return tmp_path / "data/chair"


def balls(points, radius):
    return [cells(points[np.linalg.norm(points - centre, axis=1) < radius]) for centre in points]


def test_training_inputs_are_balls_and_evaluation_inputs_are_stored(chair):
    data = VoxelDataModule(train=chair / "train.txt", test=chair / "test.txt", sphere_radius=0.8)
    (batch,) = data.test_dataloader()
    assert list(batch) == ["index", "state", "target", "name"] and batch["name"] == ["a", "b c", "é.1"]
    assert [cell_set(rows) for rows in batch["state"]] == [cells(points[:5]) for points in SURFACES.values()]
    assert [cell_set(rows) for rows in batch["target"]] == [cells(points) for points in SURFACES.values()]
    views = {cell_set(rows) for rows in data.batch("train", [0] * 600, augment=True)["state"]}
    assert views == set(balls(SURFACES["a"], 0.8))


def test_several_centres_and_the_point_count(chair):
    single = balls(SURFACES["a"], 0.8)
    pairs = {first | second for first in single for second in single}
    data = VoxelDataModule(train=chair / "train", sphere_radius=0.8, max_sphere_centers=2)
    views = [cell_set(rows) for rows in data.batch("train", [0] * 600, augment=True)["state"]]
    assert set(views) <= pairs and 0.45 < np.mean([view in single for view in views]) < 0.65
    data = VoxelDataModule(train=chair / "train", sphere_radius=9, surface_count=7)
    state = data.batch("train", [0] * 100, augment=True)["state"]
    assert set(state.counts.tolist()) == {7} and cell_set(state.values.unique(dim=0)) == cells(SURFACES["a"])


def test_target_files_shift_the_input_and_bring_features(chair, tmp_path):
    shifts = np.float32([[1, 0, 2, 0], [0, 3, 0, 0]]) / 32
    for name, points in SURFACES.items():
        for copy, shift in enumerate(shifts):
            coord = np.rint((points + shift[:3]) * 32)[copy:]
            save(
                tmp_path / f"targets/chair/train/{name}_{copy}.npz",
                coord=coord,
                feat=coord[:, :2] / 2,
                translation=shift[None],
            )
    data = VoxelDataModule(train=chair / "train.txt", targets=tmp_path / "targets", sphere_radius=9)
    batch = data.batch("train", [1] * 20, augment=True)
    assert set(batch["target"].counts.tolist()) == {39, 40}
    assert torch.equal(batch["target_feat"].values, batch["target"].values[:, :2] / 2)
    assert batch["state_feat"].values.shape == (800, 2) and not batch["state_feat"].values.any()
    for state, target in zip(batch["state"], batch["target"], strict=True):
        assert cell_set(state) == cells(SURFACES["b c"] + shifts[40 - len(target), :3])
    with pytest.raises(DataError, match="voxel_size that it was made at"):
        VoxelDataModule(train=chair / "train.txt", targets=tmp_path / "targets", voxel_size=0.02).setup()


def test_points_in_other_units_are_refused_and_inspect_scales_to_them(tmp_path, capsys):
    save(tmp_path / "scans/a.npz", points=RANDOM.uniform(0, 800, (2000, 3)))
    with pytest.raises(ConfigError, match="single cell.* Set voxel_size"):
        VoxelDataModule(train=tmp_path / "scans").setup()
    with pytest.warns(UserWarning, match="single cell"):
        VoxelDataModule(train=tmp_path / "scans", voxel_size=1).setup()
    main(["inspect", str(tmp_path / "scans")])
    assert yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]["sphere_radius"] == 200


def test_the_room_layout(tmp_path):
    first, second, _ = SURFACES.values()
    save(tmp_path / "rooms_04/00000007/pointcloud/pointcloud_00.npz", points=first.astype(np.float16), normals=first)
    save(tmp_path / "test/rooms_04/00000009/surface.npz", surface=second)
    for rate, count in ((0.2, 3), (0.5, 9)):
        save(tmp_path / f"test/rooms_04/00000009/pointcloud_{rate}.npz", points=second[:count])
    save(tmp_path / "targets/rooms_04/9.npz", coord=np.rint(second * 32)[::-1])
    (tmp_path / "rooms_04/train.lst").write_text("00000007\n")
    (tmp_path / "rooms_04/test.lst").write_text("00000009\n")
    sources = {"train": tmp_path / "rooms_04/train.lst", "test": tmp_path / "rooms_04/test.lst"}
    assert cell_set(VoxelDataModule(train=sources["train"]).dataset("train")[0]["target"]) == cells(
        first.astype(np.float16)
    )
    sample = VoxelDataModule(**sources, obj_min_rate=0.5, targets=tmp_path / "targets").dataset("test")[0]
    assert (
        cell_set(sample["state"]) == cells(second[:9])
        and sample["target"].tolist() == np.rint(second * 32)[::-1].tolist()
    )
    with pytest.raises(DataError, match="obj_min_rate"):
        VoxelDataModule(**sources).setup("test")


def test_sources_that_would_mislead(chair):
    (chair / "test.txt").write_text("a\nabsent\n")
    (chair / "twice.txt").write_text("a\na\n")
    (chair / "stray.xyz").write_text("1 2 3")
    for source, message in [
        (chair, "stray.xyz lies beside the split folders"),
        (chair / "test.txt", "no file for 'absent'"),
        (chair / "twice.txt", "more than once"),
        (chair / "nothing", "no file or folder at"),
    ]:
        with pytest.raises(DataError, match=message):
            VoxelDataModule(train=source).setup()


def test_workers_stock_loaders_and_pickling_agree(tmp_path):
    for name, points in SURFACES.items():
        save(tmp_path / f"shapes/{name}.npz", points=points)
    options = {"train": tmp_path / "shapes", "val": tmp_path / "shapes", "batch_size": 3, "sphere_radius": 1}
    modules = [VoxelDataModule(num_workers=workers, **options) for workers in (0, 3)]
    first, second = ([listed(batch) for _ in range(3) for batch in data.train_dataloader()] for data in modules)
    assert first == second and first[0] != first[1]
    data = pickle.loads(pickle.dumps(modules[0]))
    (stock,) = DataLoader(data.dataset("val"), 3, collate_fn=data.collate_fn, num_workers=1)
    assert listed(stock) == listed(VoxelDataModule(seed=5, **options).batch("val", range(3)))
    assert listed(stock) != listed(VoxelDataModule(split_seed=5, **options).batch("val", range(3)))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.npz", "b c.npz", "shapes", "é.1.npz"]


@pytest.mark.parametrize("up", ["x", "y", "z"])
def test_the_up_axis_points_up_in_pictures(up):
    high = np.eye(3, dtype=int)[["xyz".index(up)]] * 5
    picture = render_cells([(high, ORANGE), (-high, GREY)], up=up).transpose(1, 2, 0)
    assert np.nonzero((picture == ORANGE).all(2))[0].max() < 96 < np.nonzero((picture == GREY).all(2))[0].min()


def test_inspect_prints_a_config_that_loads(chair, capsys):
    assert main(["inspect", str(chair / "train.txt")]) == 0
    printed = capsys.readouterr().out
    assert "shapes: 3," in printed and "stored inputs: 3" in printed
    assert len(VoxelDataModule(**yaml.safe_load(printed)["data"]["init_args"]).dataset("train")) == 3


def test_the_chairs_config_logs_scores_previews_and_a_video():
    grids = np.random.default_rng(0).random((26, 32, 32, 32)) < 0.005
    np.save("noise.npy", grids)
    config = yaml.safe_load((Path(__file__).parents[2] / "configs/chairs.yaml").read_text())
    for callback in config["trainer"]["callbacks"]:
        if "steps" in callback.get("init_args", {}):
            callback["init_args"]["steps"] = 2
    Path("short.yaml").write_text(yaml.safe_dump(config))
    arguments = ["--data.train=noise.npy", "--trainer.max_steps=2", "--model.width=2", "--model.transitions=2"]
    assert main(["fit", "--config=short.yaml", *arguments, "--trainer.enable_progress_bar=false"]) == 0
    wandb.finish()
    logged = {key: value for row in history("runs") for key, value in row.items()}
    assert all(logged[key] >= 0 for key in ("val/loss", "test/chamfer", "test/mmd", "test/tmd", "test/uhd"))
    types = [logged[key]["_type"] for key in ("growth/val", "batch/val/cloud_0", "batch/augmented/image")]
    assert types == ["video-file", "object3D-file", "image-file"]


@pytest.mark.slow
def test_the_dense_example_learns():
    write_digits()
    assert main(["fit", "--config=digit_cells", "--trainer.max_steps=250", "--trainer.enable_progress_bar=false"]) == 0
    wandb.finish()
    (row,) = (row for row in history("runs") if "val/accuracy" in row)
    assert row["val/accuracy"] > 0.5
