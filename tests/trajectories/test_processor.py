"""From a live observation to evaluation's batch, and from a policy's output to the robot's units."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

import feedline
from feedline import ConfigError, DataError
from feedline.datamodules import TrajectoryDataModule
from feedline.testing.probe import Probe
from support import trajectories as made
from support.docs import ROOT
from support.robots import named_robot, with_depth, write_demos
from support.serving import assert_same_bits, check_processor, checkpoint_of
from support.trajectories import CAMERA, TASKS

STATE = "observation.state"
RELEASED = Path(__file__).parents[1] / "released/v2/checkpoints"
OPTIONS = {
    "rename": {CAMERA: "top"},
    "window": {"top": [-2, 0], STATE: [-1, 0], "action": range(3)},
    "joints": {"action": ["gripper", "y", "x"], STATE: ["y", "x"]},
    "relative": {"action": STATE},
    "absolute": {"action": ["gripper"]},
    "normalize": {"action": "quantiles", STATE: "mean_std", "top": "imagenet"},
    "pad_to": {"action": 6, STATE: 4},
    "resize": 14,
    "keep_aspect": True,
    "crop": 11,
}


def observation(row):
    return {CAMERA: made.pictures(row), STATE: made.states(np.array(row)), "task": TASKS[0]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return TrajectoryDataModule(train=named_robot(tmp_path_factory.mktemp("robot")), **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("edges", ["repeat", "zero"])
def test_it_equals_evaluation_where_the_data_is_gone(tmp_path, edges):
    root, augment = named_robot(tmp_path / "set"), v2.ColorJitter(0.5)
    data = TrajectoryDataModule(train=root, edges=edges, eval_augment=augment, **OPTIONS)
    samples = {0: observation(0), 1: [observation(0), observation(1)], 4: [observation(row) for row in range(5)]}
    keys = ["top", "top_mask", STATE, f"{STATE}_mask", f"{STATE}_dims", "action_dims", "action_origin", "task"]
    processor = check_processor(data, samples, keys=keys, gone=[root], eval_augment=augment)
    batch = processor(samples[1])
    restored = processor.restore("action", data.batch("train", [1])["action"], batch)
    np.testing.assert_allclose(restored[0], made.actions(np.arange(1, 4)), atol=1e-6)
    assert processor.needs == [STATE, "top"] and processor.history == 3


class Reaching(Probe):
    def forward(self, batch):
        return torch.ones(len(batch["top"]), 16, 3)


def test_the_manual_runs_a_policy_in_under_ten_lines():
    training, serving = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/policies.md").read_text(encoding="utf-8"))
    root, names = named_robot(Path("so101_pick")), {"TrajectoryDataModule": TrajectoryDataModule}
    exec(training, names)
    checkpoint_of(names["data"], "last.ckpt")
    root.rename("gone")
    names = {"feedline": feedline, "torch": torch, "Policy": Reaching}
    names |= {"camera": SimpleNamespace(read=lambda: made.pictures(0)), "robot": SimpleNamespace(joints=lambda: [5, 7])}
    exec(serving, names)

    rows = np.concatenate([np.minimum(own[:, None] + np.arange(16), own[-1]) for own in made.rows_by_episode()])
    moves = made.actions(rows)[..., :2] - made.states(rows[:, :1])
    farthest = np.quantile(moves, 0.99, axis=(0, 1))
    np.testing.assert_allclose(names["actions"][:, :2], np.tile(farthest + np.array([5, 7]), (16, 1)), rtol=1e-5)
    assert len(serving.splitlines()) < 10


def test_what_a_robot_observes_of_its_last_action_is_needed(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", obs__last_action=np.zeros((6, 3)), next_obs__x=np.zeros(6))
    assert TrajectoryDataModule(train=path).processor().needs == ["obs/last_action"]


def test_pictures_and_joints_come_in_any_usual_form(data):
    processor, given = data.processor(), observation(3)
    expected, pixels = processor(given), given[CAMERA]
    PIL.Image.fromarray(pixels).save("top.png")
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    joints = {"y": -3, "x": 9 / 7, "unused": 0}
    for picture in (PIL.Image.fromarray(pixels).convert("RGBA"), "top.png", tensor, tensor / 255, np.float32(pixels)):
        batch = processor({"top": picture, STATE: joints, "task": TASKS[0], "battery": 0.5})
        assert_same_bits(list(batch.values()), list(expected.values()))
    assert "task" not in processor({"top": pixels, STATE: joints})  # of which training had two
    assert np.array_equal(given[STATE], made.states(np.array(3)))


def test_liberos_flip_is_made_and_stated(tmp_path):
    path, pixels = with_depth(tmp_path / "a.hdf5", libero=True, rewards=np.zeros(6))
    data = TrajectoryDataModule(train=path, resize=20, crop=16, normalize={"obs/*": "mean_std"})
    processor = feedline.load_processor(checkpoint_of(data))
    live = {"obs/top_image": pixels[2], "obs/wrist_image": pixels[2], "obs/top_depth": pixels[2, ..., 0] + 1000.0}
    batch, expected = processor(live), data.batch("train", [2])
    assert list(batch) == [*sorted(live), "task"]
    assert_same_bits(list(batch.values()), [expected[key] for key in batch])
    steps = {step["step"]: step for step in json.loads(json.dumps(processor.to_dict()))["steps"]}
    assert steps["flip"] == {"step": "flip", "keys": sorted(live), "direction": "top to bottom"}

    picture = PIL.Image.fromarray(pixels[2][::-1]).resize(steps["resize"]["size"], PIL.Image.Resampling.BILINEAR)
    numbers = {name: torch.tensor(each) for name, each in steps["normalize"]["keys"]["obs/top_image"].items()}
    cropped = v2.functional.pil_to_tensor(v2.CenterCrop(steps["crop"]["size"])(picture))
    assert torch.equal(batch["obs/top_image"][0], (cropped / 255 - numbers["shift"]) / numbers["scale"])


def test_a_released_checkpoint_gives_a_processor_unless_a_flip_is_in_doubt():
    path = RELEASED / "trajectories_lerobot.ckpt"
    processor = feedline.load_processor(path)
    stored = torch.load(path)["TrajectoryDataModule"]["normalization"]["keys"]
    batch = processor(observation(3))
    state = (torch.tensor([9 / 7, -3]) - stored[STATE]["mean"]) / stored[STATE]["std"]
    assert torch.allclose(batch[STATE][0], state) and batch[CAMERA].shape == (1, 2, 3, 2, 2)
    assert torch.allclose(processor.restore("action", torch.ones(3))[:2], stored["action"]["max"][:2])
    with pytest.raises(DataError, match="whether 'obs/camera' was stored upside down"):
        feedline.load_processor(RELEASED / "trajectories_robomimic.ckpt")({"obs/camera": made.pictures(0)})


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("frame.png", "is a dict, or a list of dicts"),
        ([], "is a dict, or a list of dicts"),
        ({STATE: [0, 0]}, "lacks 'top'. Expected 'observation.state', 'top'"),
        ([{STATE: [0, 0]}, observation(1)], "An earlier observation lacks 'top'"),
        (observation(0) | {STATE: [0, 0, 0]}, r"is \[3\]. Expected \[2\]"),
        (observation(0) | {STATE: [0, np.nan]}, "holds NaN"),
        (observation(0) | {STATE: {"x": 0}}, r"The joints \['y'\]"),
        (observation(0) | {STATE: "far"}, "array of numbers"),
        (observation(0) | {CAMERA: made.pictures(0)[..., 0]}, "Expected RGB"),
        (observation(0) | {CAMERA: made.pictures(0)[:, :16]}, r"is \[16, 16, 3\]. Expected \[16, 24, 3\]"),
        (observation(0) | {CAMERA: made.pictures(0) / 127.5 - 1}, "Expected bytes, or floats on 0 to 1"),
        (observation(0) | {"task": 3}, "Expected one text"),
    ],
)
def test_a_wrong_observation_says_what_was_expected(data, sample, message):
    with pytest.raises(DataError, match=message):
        data.processor()(sample)


def test_restore_refuses_what_it_would_get_wrong(data):
    processor = data.processor()
    with pytest.raises(ConfigError, match="pass the batch"):
        processor.restore("action", torch.zeros(1, 3, 6))
    with pytest.raises(ConfigError, match=r"must end in \[3\] or \[6\]"):
        processor.restore("action", torch.zeros(1, 3, 4), processor(observation(0)))
    with pytest.raises(ConfigError, match="The batch has 2 samples"):
        processor.restore("action", torch.zeros(3, 6), data.batch("train", [0, 1]))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_only_task_that_was_trained_on_need_not_be_given(tmp_path, version):
    source, _ = made.write_lerobot(tmp_path, version=version, video=False)
    data = TrajectoryDataModule(train=source, keys=[STATE], episodes=[1, 3])
    processor = feedline.load_processor(checkpoint_of(data))
    assert processor({STATE: [0, 0]})["task"] == [TASKS[1]]
