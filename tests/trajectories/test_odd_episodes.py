"""Sets in which one episode, file or set differs from the others."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import h5py
import numpy as np
import pytest
import torch
import yaml

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import CombinedDataModule, TrajectoryDataModule
from support.trajectories import write_aloha, write_lerobot, write_robomimic

LENGTHS, CAMERA = [4] * 4, "observations/images/top"


def replace(path, name, values):
    with h5py.File(path, "r+") as file:
        file.pop(name, None)
        if values is not None:
            file[name] = values


@pytest.mark.parametrize(
    ("name", "values"), [(CAMERA, np.zeros((4, 90), np.uint8)), (CAMERA, None), ("action", np.zeros((4, 7)))]
)
def test_an_odd_first_episode_is_the_damaged_one(tmp_path, name, values):
    root, names = write_aloha(tmp_path / "set", LENGTHS, compressed=True)
    replace(root / "episode_0.hdf5", name, values)
    with pytest.raises(DataError, match=r"episode_0\.hdf5"):
        TrajectoryDataModule(train=root).setup()
    with pytest.warns(UserWarning, match=r"episode_0\.hdf5"):
        skipped = TrajectoryDataModule(train=root, on_error="skip").batch("train", range(12))
    chosen = TrajectoryDataModule(train=root, episodes=[1, 2, 3]).batch("train", range(12))
    assert all(torch.equal(skipped[key], chosen[key]) for key in (*names, "episode"))


def test_inspect_names_the_damage_of_a_small_set_and_chooses_the_rest(tmp_path, capsys):
    root, _ = write_aloha(tmp_path / "set", LENGTHS[:3])
    replace(root / "episode_0.hdf5", CAMERA, None)
    main(["inspect", str(root)])
    printed = capsys.readouterr().out
    assert "damaged: 1" in printed and "episode_0.hdf5" in printed
    data = TrajectoryDataModule(**yaml.safe_load(printed)["data"]["init_args"])
    assert sorted(np.unique(data.field(split, "episode")).tolist() for split in ("train", "val")) == [[1], [2]]


def test_whole_numbers_in_one_episode_do_not_make_the_key_an_integer(tmp_path):
    path, _ = write_robomimic(tmp_path, LENGTHS)
    for number in range(4):
        replace(path, f"data/demo_{number}/rewards", np.full(4, 0.5 if number else 1))
    replace(path, "data/demo_0/rare", np.zeros(4))
    with pytest.warns(UserWarning, match="'rare', as few episodes have it"):
        assert TrajectoryDataModule(train=path).batch("train", [0, 4])["rewards"].tolist() == [1, 0.5]


@pytest.mark.parametrize("copy", ["episode_0 (1).hdf5", "episode_00.hdf5"])
def test_a_stray_copy_renumbers_nothing(tmp_path, copy):
    root, _ = write_aloha(tmp_path / "set", LENGTHS)
    shutil.copy(root / "episode_0.hdf5", root / copy)
    with pytest.raises(DataError, match="numbers are unclear") as raised:
        TrajectoryDataModule(train=root).setup()
    assert copy in str(raised.value)


@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 1), (1, 9, 8)])
def test_depth_maps_of_any_form_are_turned_upright(tmp_path, shape):
    path, _ = write_robomimic(tmp_path, [2], libero=True)
    depth = np.arange(144, dtype=np.float32).reshape(2, 9, 8)
    replace(path, "data/demo_0/obs/agentview_depth", depth[:, ::-1].reshape(2, *shape))
    served = TrajectoryDataModule(train=path).batch("train", [0, 1])["obs/agentview_depth"]
    assert np.array_equal(served, depth.reshape(2, *shape))


@pytest.mark.filterwarnings("ignore:.* (frames a second|as the numbers of)")
@pytest.mark.parametrize(
    ("rate", "joints", "window", "refusal"),
    [
        (30, "xyz", {"action": range(2)}, "frames a second.* 10.* 30"),
        (10, "yxz", None, r"\['x', 'y', 'z'\].*\['y', 'x', 'z'\]"),
        (30, "xyz", None, None),
        (10, "abc", {"action": range(2)}, None),
    ],
)
def test_sets_with_other_rates_or_joint_orders_are_mixed_only_if_asked(tmp_path, rate, joints, window, refusal):
    roots = [write_lerobot(tmp_path / name, version="v2.1", video=False)[0] for name in "ab"]
    for root, fps, names in zip(roots, (10, rate), ("xyz", joints), strict=True):
        info = json.loads((file := root / "meta/info.json").read_text())
        info["features"]["action"]["names"] = list(names)
        file.write_text(json.dumps(info | {"fps": fps}))
    module = partial(TrajectoryDataModule, keys=["action"], window=window)
    mixture = CombinedDataModule(modules=[module(train=root) for root in roots])
    for data in (module(train=roots), module(train=roots[0], val=roots[1]), mixture):
        with pytest.raises(ConfigError, match=refusal) if refusal else nullcontext():
            data.setup()
    module(train=roots, mix_unlike=True).setup()
    with pytest.raises(DataError, match=f"Give {roots[0]}."):
        TrajectoryDataModule(train=roots[0] / "meta/info.json").setup()


def test_rare_motion_is_scaled_and_a_cameras_bytes_normalise_as_batches_do(tmp_path):
    path, names = write_robomimic(tmp_path, [200])
    replace(path, "data/demo_0/gripper", 300.0 * (np.arange(200) == 7))
    data = TrajectoryDataModule(train=path, normalize={"gripper": "quantiles", names[2]: "mean_std"})
    batch = data.batch("train", [6, 7])
    frames = TrajectoryDataModule(train=path, dtype="uint8").batch("train", [6, 7])[names[2]]
    assert batch["gripper"].tolist() == [0, 1]
    for given in (frames, frames.numpy()):
        assert np.allclose(data.normalize(names[2], given), batch[names[2]], atol=1e-5)
