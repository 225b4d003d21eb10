"""The example that trains one policy on two robots."""

import runpy
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import wandb
import yaml

import feedline
from feedline.cli import main
from feedline.examples import co_training
from feedline.examples.co_training import SharedPolicy, two_robots
from feedline.testing import plain
from support.docs import ROOT
from support.robots import write_two_robots
from support.serving import assert_same_bits
from support.wandb_runs import history

CONFIG = ROOT / "configs/two_robots.yaml"
STEPS, HELD_OUT = 6, 0.4
STORED = {
    "aloha": ("action", ["observations/qpos", "observations/images/top"]),
    "panda": ("actions", ["obs/robot0_eef_pos", "obs/agentview_image", "obs/robot0_eye_in_hand_image"]),
}


def fit(aloha, panda, name, *flags):
    """The shipped config, with a checkpoint at every other step. It returns them by their steps."""
    config = yaml.safe_load(CONFIG.read_text())
    for callback in config["trainer"]["callbacks"][1:]:
        callback["init_args"] = {"steps": STEPS}
    saving = {"dirpath": name, "filename": "{step}", "every_n_train_steps": 2, "save_top_k": -1}
    config["trainer"]["callbacks"].append({"class_path": "ModelCheckpoint", "init_args": saving})
    config["trainer"] |= {"max_steps": STEPS, "enable_progress_bar": False, "devices": 1}
    for module in config["data"]["init_args"]["modules"].values():
        module["init_args"]["val_fraction"] = HELD_OUT
    Path("brief.yaml").write_text(yaml.safe_dump(config))
    sources = [f"--data.modules.aloha.train={aloha}", f"--data.modules.panda.train={panda}"]
    assert main(["fit", "--config=brief.yaml", *sources, "--data.batch_size=8", "--data.num_workers=0", *flags]) == 0
    wandb.finish()
    return {int(path.stem.removeprefix("step=")): path for path in Path(name).glob("step=*.ckpt")}


def stored_episode(robot, sources, number):
    """Its actions, and what the robot observed, as h5py reads them."""
    path, group = sources[robot], f"data/demo_{number}"
    if robot == "aloha":
        path, group = path / f"episode_{number}.hdf5", "/"
    action, observed = STORED[robot]
    with h5py.File(path) as file:
        return file[group][action][:], {key: file[group][key][:] for key in observed}


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True])
def test_it_resumes_exactly_and_gives_each_robots_units_without_the_data(is_real, request):
    if is_real:
        folder = request.getfixturevalue("real_data") / "trajectories"
        aloha = Path(shutil.copytree(folder / "aloha_sim", "aloha"))
        panda = Path(shutil.copy(folder / "robomimic/lift_image.hdf5", "panda.hdf5"))
    else:
        aloha, panda = write_two_robots()
    unbroken = fit(aloha, panda, "unbroken")
    logged = {key: value for row in history("runs") for key, value in row.items()}
    assert {"val/error/aloha", "val/error/panda"} <= logged.keys()
    resumed = fit(aloha, panda, "resumed", f"--ckpt_path={unbroken[2]}")
    weights = [plain(dict(torch.load(path)["state_dict"])) for path in (resumed[STEPS], unbroken[STEPS], unbroken[2])]
    assert weights[0] == weights[1] != weights[2]

    data, sources = two_robots(str(aloha), str(panda), HELD_OUT), {"aloha": aloha, "panda": panda}
    batches = {robot: data.batch(f"val/{robot}", [1]) for robot in sources}
    episodes = {robot: stored_episode(robot, sources, int(batches[robot]["episode"])) for robot in sources}
    aloha.rename("gone"), panda.unlink()

    policy = SharedPolicy.load_from_checkpoint(resumed[STEPS]).eval()
    for robot, stride, size in (("aloha", 2.5, 14), ("panda", 1, 7)):
        actions, observed = episodes[robot]
        processor = feedline.load_processor(resumed[STEPS], robot)
        assert sorted(processor.needs) == ["scene", "state", "wrist"][: len(observed)]
        batch = processor({key: values[1] for key, values in observed.items()})
        for key in ("state", "scene", "wrist", "wrist_present", "source", "action_dims", "action_origin"):
            assert_same_bits(batch[key], batches[robot][key], key)
        assert bool(batch["wrist_present"]) == (robot == "panda")
        chunk = actions[np.minimum(1 + np.rint(stride * np.arange(8)).astype(int), len(actions) - 1)]
        restored = processor.restore("action", batches[robot]["action"], batch)
        np.testing.assert_allclose(restored[0], chunk, rtol=1e-5, atol=1e-6)
        assert processor.restore("action", policy(batch), batch).shape == (1, 8, size)


@pytest.mark.slow
def test_the_script_trains_and_validates(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["co_training.py", *map(str, write_two_robots())])
    monkeypatch.setenv("PL_TRAINER_FAST_DEV_RUN", "1")
    monkeypatch.setenv("PL_TRAINER_DEVICES", "1")
    trainer = runpy.run_path(co_training.__file__, run_name="__main__")["data"].trainer
    assert trainer.global_step == 1 and "val/error/panda" in trainer.callback_metrics


def test_the_policy_ignores_an_absent_camera_and_padded_numbers():
    data = two_robots(*map(str, write_two_robots()))
    batch, policy = data.batch("train", [0, len(data.dataset("train")) - 1]), SharedPolicy(width=8)
    assert batch["wrist_present"].tolist() == [False, True] and batch["action_dims"].sum(1).tolist() == [14, 7]
    changed = policy(batch | {"wrist": batch["wrist"] + torch.randn_like(batch["wrist"])}) != policy(batch)
    assert changed.flatten(1).any(1).tolist() == [False, True]
    policy.log = lambda *_, **__: None
    spoiled = batch["action"].masked_fill(~batch["action_dims"][:, None], 9)
    assert policy.training_step(batch | {"action": spoiled}, 0) == policy.training_step(batch, 0)
