"""Patterns, given statistics, and statistics that a live reading cannot blow up."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from feedline import ConfigError
from feedline.datamodules import TrajectoryDataModule
from support import trajectories as made
from support.robots import named_robot, whole, write_demos
from support.serving import checkpoint_of
from support.trajectories import CAMERA

STATE, MODES = "observation.state", ["mean_std", "min_max", "quantiles"]


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return named_robot(tmp_path_factory.mktemp("robot"))


def test_the_closest_pattern_wins_and_whole_numbers_are_left_alone(robot):
    normalize = {"*": "min_max", "observation.*": "mean_std", "*.images.*": "imagenet", "timestamp": None}
    normalize |= {"observation.images.*": "imagenet"}
    plain, batch = (whole(TrajectoryDataModule(train=robot, normalize=each)) for each in (None, normalize))
    by_name = whole(TrajectoryDataModule(train=robot, normalize={"action": "min_max", STATE: "mean_std"}))
    assert all(torch.equal(batch[key], by_name[key]) for key in ("action", STATE, "timestamp", "frame_index"))
    assert torch.equal(batch[CAMERA], v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(plain[CAMERA]))
    only = whole(TrajectoryDataModule(train=robot, normalize="imagenet"))
    assert torch.equal(only[CAMERA], batch[CAMERA]) and torch.equal(only["action"], plain["action"])


def test_given_statistics_need_no_training_data(robot):
    normalize = {"action": {"min": [0, -2, 1], "max": [10, 2, 1]}, STATE: {"mean": 3, "std": [2, 4]}}
    batch = whole(TrajectoryDataModule(test=robot, normalize=normalize), "test")
    rows = np.arange(len(batch["index"]))
    np.testing.assert_allclose(batch["action"], (made.actions(rows) - [5, 0, 1]) / [5, 2, 1], atol=1e-6)
    np.testing.assert_allclose(batch[STATE], (made.states(rows) - 3) / [2, 4], atol=1e-5)


def test_one_runs_statistics_can_be_given_to_another_and_are_saved_with_it(tmp_path, robot):
    first = TrajectoryDataModule(train=robot, normalize={"action": "quantiles", "*.top": "mean_std"})
    given = {
        key: {"mode": "quantiles" if key == "action" else "mean_std", **own} for key, own in first.statistics().items()
    }
    second = TrajectoryDataModule(train=named_robot(tmp_path / "short", lengths=[5]), normalize=given)
    loaded = TrajectoryDataModule.load_from_checkpoint(checkpoint_of(second), weights_only=True)
    for data in (second, loaded):
        assert all(torch.equal(whole(data)[key], whole(first)[key][:5]) for key in ("action", CAMERA))


def test_a_checkpoint_remembers_what_a_pattern_matched(tmp_path):
    root = named_robot(tmp_path / "set")
    data = TrajectoryDataModule(train=root, normalize={"obs*": "min_max"})
    batch, checkpoint = whole(data), checkpoint_of(data)
    root.rename(tmp_path / "gone")
    deployed = TrajectoryDataModule.load_from_checkpoint(checkpoint, weights_only=True)
    assert torch.equal(deployed.denormalize(STATE, batch[STATE]), data.denormalize(STATE, batch[STATE]))
    with pytest.raises(ConfigError, match="normalize was"):
        TrajectoryDataModule.load_from_checkpoint(checkpoint, normalize={"obs*": "mean_std"})


def test_obs_and_next_obs_share_the_statistics_of_both(tmp_path):
    states = np.arange(7.0)[:, None] ** 3
    path = write_demos(tmp_path / "a.hdf5", obs__x=states[:-1], next_obs__x=states[1:])
    options = {"rename": {"next_obs/x": "then"}, "normalize": {"obs/x": "min_max", "then": "min_max"}}
    batch = whole(TrajectoryDataModule(train=path, **options))
    assert torch.equal(batch["then"][:-1], batch["obs/x"][1:])
    assert batch["obs/x"][0] == -1 and batch["then"][-1] == 1
    given = whole(TrajectoryDataModule(train=path, normalize={"*x": "min_max", "obs/x": {"min": 0, "max": 2}}))
    assert np.array_equal(given["next_obs/x"], states[1:] - 1)


@pytest.mark.parametrize(
    ("normalize", "is_scaled"),
    [
        ({"obs/x": "min_max"}, True),
        ({"obs/x": {"min": 0, "max": 216}}, True),
        ({"obs/x": "min_max", "next_obs/x": None}, False),
        ({"obs/*": "min_max"}, True),
        ({"obs/*": "min_max", "*": "mean_std"}, True),
        ({"obs/*": "mean_std", "obs/x": "min_max"}, True),
        ({"obs/*": "min_max", "next*": None}, False),
        ({"obs/*": "min_max", "obs/x": None}, False),
    ],
)
def test_next_obs_follows_the_entry_of_obs(tmp_path, normalize, is_scaled):
    states = np.arange(7.0)[:, None] ** 3
    path = write_demos(tmp_path / "a.hdf5", obs__x=states[:-1], next_obs__x=states[1:])
    data = TrajectoryDataModule(train=path, normalize=normalize)
    loaded = TrajectoryDataModule.load_from_checkpoint(checkpoint_of(data), weights_only=True)
    expected = states[1:] / 108 - 1 if is_scaled else states[1:]
    for each in (data, loaded):
        np.testing.assert_allclose(whole(each)["next_obs/x"], expected, atol=1e-6)


def test_next_obs_follows_a_renamed_obs_but_not_under_an_old_checkpoint(tmp_path):
    states = np.arange(7.0)[:, None] ** 3
    path = write_demos(tmp_path / "a.hdf5", obs__x=states[:-1], next_obs__x=states[1:])
    data = TrajectoryDataModule(train=path, rename={"obs/x": "state"}, normalize={"state": "min_max"})
    np.testing.assert_allclose(whole(data)["next_obs/x"], states[1:] / 108 - 1, atol=1e-6)
    assert "next_obs/x" not in data.processor().needs
    old = data.state_dict()
    del old["settings"]["scales_next"], old["processor"]
    data.load_state_dict(old)
    assert np.array_equal(whole(data)["next_obs/x"], states[1:])


@pytest.mark.parametrize("mode", MODES)
def test_rounding_noise_is_constant_and_a_small_motion_is_not(tmp_path, mode):
    odd = np.arange(6) % 2
    joints = np.stack([5000.0 * odd, 0.8 + odd * 2e-7, odd * 1e-7, 0.8 + odd * 2e-4], 1)
    data = TrajectoryDataModule(train=write_demos(tmp_path / "a.hdf5", obs__x=joints), normalize={"obs/x": mode})
    scaled = data.normalize("obs/x", torch.tensor([5000, 0.801, 0.001, 0.8002]))
    assert scaled.tolist() == pytest.approx([1, 0.001, 0.001, 1], rel=1e-3)


def test_a_checkpoints_statistics_are_used_as_they_are(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", obs__x=0.8 + np.arange(6)[:, None] % 2 * 2e-7)
    data = TrajectoryDataModule(train=path, normalize={"obs/x": "mean_std"})
    state = torch.load(checkpoint_of(data))["TrajectoryDataModule"]
    state["normalization"]["keys"]["obs/x"]["std"] = torch.tensor([1e-7])
    data.load_state_dict(state)
    assert whole(data)["obs/x"].abs().max() > 0.5


@pytest.mark.parametrize(
    ("normalize", "message"),
    [
        ({"obs/*": "min_max"}, "pattern 'obs/\\*', which matches none of 'action'"),
        ({"action": "imagenet"}, "which is for pictures"),
        ({"action": ["min_max"]}, "must be one of"),
        ({"action": {"mean": 0}}, "Give 'mean' and 'std'"),
        ({"action": {"mean": 0, "std": 1, "min": 0, "max": 1}}, "add 'mode'"),
        ({"action": {"mean": [0, 0], "std": [1, 1]}}, r"of the shape \[2\], and 'action' needs \[3\]"),
        ({"action": {"mean": [0, 0], "std": [1, 1, 1]}}, "differ in their shapes"),
        ({"action": {"mean": "x", "std": 1}}, "finite number"),
        ({"action": {"mean": float("nan"), "std": 1}}, "finite number"),
        ({"action": {"min": 1, "max": 0}}, "negative spread"),
        ({CAMERA: {"mean": [124, 116, 104], "std": 58}}, "divide its 'mean' by 255"),
    ],
)
def test_wrong_arguments(robot, normalize, message):
    with pytest.raises(ConfigError, match=message):
        TrajectoryDataModule(train=robot, normalize=normalize).setup()


def test_a_pattern_does_not_lose_a_renamed_key_unseen(robot):
    options = {"train": robot, "rename": {STATE: "state"}}
    with pytest.raises(ConfigError, match="matches 'observation.state', but a batch calls that 'state'"):
        TrajectoryDataModule(**options, normalize={"observation.*": "min_max"}).setup()
    batch = whole(TrajectoryDataModule(**options, normalize={"observation.*": "min_max", "state": None}))
    assert np.array_equal(batch["state"], np.float32(made.states(np.arange(len(batch["state"])))))


def test_a_pattern_takes_a_key_that_only_the_first_set_stores_as_whole_numbers(tmp_path):
    sets = [
        write_demos(tmp_path / "a.hdf5", actions=np.arange(6)),
        write_demos(tmp_path / "b.hdf5", actions=np.arange(6.0, 12)),
    ]
    batch = whole(TrajectoryDataModule(train=sets, normalize={"*": "min_max"}))
    np.testing.assert_allclose(batch["actions"], np.linspace(-1, 1, 12), atol=1e-6)


@pytest.mark.parametrize("trained_size", [1, 4])
def test_statistics_are_not_spread_over_another_number_of_joints(tmp_path, trained_size):
    train = write_demos(tmp_path / "a.hdf5", actions=np.ones((6, trained_size)))
    data = TrajectoryDataModule(train=train, test=write_demos(tmp_path / "b.hdf5"), normalize={"actions": "min_max"})
    with pytest.raises(ConfigError, match=rf"b.hdf5 is \[3\] a frame, .* are for \[{trained_size}\]"):
        whole(data, "test")
