"""What makes one robot's batches fit another's: names, rates, joints, padding and relative actions."""

import shutil

import numpy as np
import pytest
import torch

from feedline import ConfigError, DataError
from feedline.datamodules import CombinedDataModule, TrajectoryDataModule
from support import trajectories as made
from support.robots import named_robot, whole, write_demos
from support.serving import checkpoint_of
from support.trajectories import CAMERA, LENGTHS

ROWS, STATE = np.arange(sum(LENGTHS)), "observation.state"
ACTIONS, STATES = np.float32(made.actions(ROWS)), np.float32(made.states(ROWS))
FIRSTS = np.repeat(np.cumsum(LENGTHS) - LENGTHS, LENGTHS)
LASTS = np.repeat(np.cumsum(LENGTHS) - 1, LENGTHS)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return named_robot(tmp_path_factory.mktemp("robot"))


def window_rows(steps):
    return np.clip(ROWS[:, None] + steps, FIRSTS[:, None], LASTS[:, None])


def test_rename_keeps_a_keys_place_and_values(robot):
    plain = whole(TrajectoryDataModule(train=robot, window={CAMERA: [-1, 0]}))
    rename = {CAMERA: "top", "action": STATE, STATE: "action"}
    renamed = whole(TrajectoryDataModule(train=robot, rename=rename, window={"top": [-1, 0]}))
    assert list(renamed) == [(rename | {f"{CAMERA}_mask": "top_mask"}).get(name, name) for name in plain]
    assert all(torch.equal(renamed[new], plain[old]) for old, new in rename.items())
    assert "top" not in whole(TrajectoryDataModule(train=robot, rename=rename, keys=["action"]))


@pytest.mark.parametrize("edges", ["repeat", "drop"])
def test_fps_takes_the_nearest_frames_of_each_set(tmp_path, edges):
    rates = {"a": 29.97, "b": 10, "c": 14}
    sets = [named_robot(tmp_path / name, fps=fps, lengths=[12]) for name, fps in rates.items()]
    batch = whole(TrajectoryDataModule(train=sets, keys=["action"], window={"action": [-1, 0, 2]}, fps=10, edges=edges))
    for episode, offsets in enumerate([[-3, 0, 6], [-1, 0, 2], [-1, 0, 3]]):
        wanted = np.arange(12)[:, None] + offsets
        real = (wanted >= 0) & (wanted < 12)
        kept = real.all(1) | (edges == "repeat")
        own = batch["episode"] == episode
        assert batch["action"][own, :, 0].tolist() == wanted.clip(0, 11)[kept].tolist()
        assert batch["action_mask"][own].tolist() == real[kept].tolist()


def test_a_set_without_a_rate_is_never_taken_to_have_the_asked_one(tmp_path):
    options = {"train": write_demos(tmp_path / "a.hdf5"), "window": {"actions": [0, 1]}, "fps": 10}
    with pytest.raises(ConfigError, match="a.hdf5, which stores none. Give it as stored_fps"):
        TrajectoryDataModule(**options).setup()
    assert whole(TrajectoryDataModule(**options, stored_fps=50))["actions"][0, :, 0].tolist() == [0, 5]


def test_joints_give_sets_one_order_and_statistics_follow_it(tmp_path, robot):
    other = named_robot(tmp_path / "other", action=("gripper", "x", "y"))
    options = {"keys": ["action"], "joints": {"action": ["y", "x"]}, "window": {"action": [0]}}
    data = TrajectoryDataModule(train=[robot, other], **options)
    expected = np.concatenate([ACTIONS[:, [1, 0]], ACTIONS[:, [2, 1]]])
    assert np.array_equal(whole(data)["action"][:, 0], expected)
    np.testing.assert_allclose(data.statistics()["action"]["mean"], expected.mean(0), rtol=1e-6)
    assert np.array_equal(data.denormalize("action", expected[:3]), ACTIONS[:3, :2])  # in the first set's order
    assert np.array_equal(data.normalize("action", ACTIONS[:3]), expected[:3])


@pytest.mark.parametrize("edges", ["repeat", "zero"])
def test_relative_actions_are_scaled_then_padded_and_come_back(tmp_path, edges):
    root = named_robot(tmp_path / "set", state=("y", "x"))
    data = TrajectoryDataModule(
        train=root,
        window={"action": range(3), STATE: [-2, -1]},
        edges=edges,
        relative={"action": STATE},
        absolute={"action": ["grip*"]},
        normalize={"action": "mean_std", STATE: "min_max"},
        pad_to={"action": 5, STATE: 5},
    )
    batch, stored = whole(data), ACTIONS[window_rows(range(3))]
    real = batch["action_mask"].numpy()
    counted = real | (edges == "repeat")
    moves = stored[..., :2] - STATES[:, None, ::-1]
    scaled = (moves - moves[counted].mean(0)) / moves[counted].std(0)
    np.testing.assert_allclose(batch["action"][..., :2], scaled * counted[..., None], atol=1e-5)
    assert batch["action"].shape[2] == 5 and not batch["action"][..., 2:].any()  # a still gripper, and the padding
    assert batch["action_dims"].tolist() == [[True] * 3 + [False] * 2] * len(ROWS)
    assert batch[f"{STATE}_dims"].sum(1).tolist() == [2] * len(ROWS)
    assert torch.allclose(data.normalize("action", torch.tensor(stored), batch)[counted], batch["action"][counted])
    assert data.preview(batch)["window_0"].caption.startswith("episode 0")

    checkpoint = checkpoint_of(data)
    shutil.rmtree(root)
    deployed = TrajectoryDataModule.load_from_checkpoint(checkpoint, weights_only=True)
    restored = deployed.denormalize("action", batch["action"], batch)
    np.testing.assert_allclose(restored[counted], stored[counted], atol=2e-5)
    with pytest.raises(ConfigError, match="'action' is relative, so pass the batch"):
        deployed.denormalize("action", batch["action"])


@pytest.mark.parametrize("seed", range(12))
def test_any_arrangement_is_undone(tmp_path, seed):
    random = np.random.default_rng(seed)
    size, steps = int(random.integers(2, 9)), sorted(random.choice(np.arange(-3, 6), 3, replace=False).tolist())
    actions, states = np.float32(random.normal(20, 10, (2, len(ROWS), size)))
    chosen = random.permutation(size)[: random.integers(2, size + 1)].tolist()
    still = int(random.integers(len(chosen)))
    data = TrajectoryDataModule(
        train=write_demos(tmp_path / "a.hdf5", LENGTHS, actions=actions, obs__state=states),
        window={"actions": steps},
        joints={"actions": chosen, "obs/state": chosen},
        relative={"actions": "obs/state"},
        absolute={"actions": [still]},
        normalize={"*": ["mean_std", "min_max", "quantiles"][seed % 3]},
        pad_to={"actions": 8, "obs/state": 9},
    )
    batch, processor = whole(data), data.processor()
    stored = actions[window_rows(steps)]
    moves = stored[..., chosen] - states[:, None, chosen] * (np.arange(len(chosen)) != still)
    np.testing.assert_allclose(data.statistics()["actions"]["max"], moves.max((0, 1)), rtol=1e-6)
    np.testing.assert_allclose(
        processor.restore("actions", batch["actions"], batch), stored[..., sorted(chosen)], atol=1e-5
    )
    live = processor({"obs/state": states[7]})
    np.testing.assert_allclose(
        processor.restore("actions", batch["actions"][7].numpy(), live), stored[7][:, sorted(chosen)], atol=1e-5
    )


def test_half_precision_comes_back_as_float32(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", actions=1000.0 + np.arange(6))
    data = TrajectoryDataModule(train=path, normalize={"actions": "min_max"})
    assert data.denormalize("actions", torch.tensor([-1, 1], dtype=torch.bfloat16)).tolist() == [1000, 1005]


def test_without_names_numbers_are_paired_by_place(tmp_path):
    state = np.arange(24.0).reshape(6, 4) ** 2
    path = write_demos(tmp_path / "a.hdf5", obs__state=state)
    options = {"relative": {"actions": "obs/state"}, "keys": ["actions"]}
    by_place = whole(TrajectoryDataModule(train=path, absolute={"actions": [-2]}, **options))
    named = {"joints": {"actions": ["a", "b", "c"]}, "absolute": {"actions": ["b"]}}
    assert np.allclose(by_place["actions"], ACTIONS[:6] - state[:, :3] * [1, 0, 1])
    assert torch.equal(whole(TrajectoryDataModule(train=path, **named, **options))["actions"], by_place["actions"])
    state[4, 0] = np.nan
    with pytest.raises(DataError, match="'obs/state' of demo_0 .* at frame 4, so 'actions' cannot be relative"):
        TrajectoryDataModule(train=write_demos(tmp_path / "b.hdf5", obs__state=state), **options).setup()


def test_a_checkpoint_of_absolute_actions_refuses_relative_ones(robot):
    options = {"train": robot, "keys": ["action", STATE], "normalize": {"action": "min_max"}}
    state = torch.load(checkpoint_of(TrajectoryDataModule(**options)))["TrajectoryDataModule"]
    earlier = {name: value for name, value in state["settings"].items() if name != "relative"}
    for settings in (state["settings"], earlier):
        with pytest.raises(ConfigError, match="relative was None"):
            data = TrajectoryDataModule(**options, relative={"action": STATE}, absolute={"action": [2]})
            data.load_state_dict(state | {"settings": settings})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"acton": "goal"}}, "rename has 'acton', which is not stored"),
        ({"rename": {"action": STATE}}, "which is stored too"),
        ({"rename": {"action": "goal", STATE: "goal"}}, "uses for another key too"),
        ({"rename": {"action": "index"}}, "every sample has of its own"),
        ({"rename": {"action": "goal"}, "window": {"action": [0]}}, "give that name in the other arguments"),
        ({"fps": 15}, "above the 10 frames a second"),
        ({"fps": 0}, "fps must be a number above 0"),
        ({"joints": ["x"]}, "joints takes a value for each key"),
        ({"joints": {"action": ["z"]}}, r"asks for 'z'.*Its numbers are \['x', 'y', 'gripper'\]"),
        ({"joints": {"action": [0, "x"]}}, "twice"),
        ({"joints": {"action": [3]}}, "asks for 3"),
        ({"pad_to": {"action": 2}}, "Nothing is cut"),
        ({"pad_to": {"action": 10**9}}, "above the limit"),
        ({"pad_to": {CAMERA: 32}}, "one row of up to"),
        ({"relative": {"action": STATE}}, "cannot pair 'gripper'.*Name them in absolute"),
        ({"relative": {"action": "state"}}, "'state' cannot be served"),
        ({"absolute": {"action": [0]}}, "which relative does not"),
    ],
)
def test_wrong_arguments(robot, options, message):
    with pytest.raises(ConfigError, match=message):
        TrajectoryDataModule(train=robot, **options).setup()


@pytest.mark.parametrize(
    ("stored", "options", "argument"),
    [
        ({"fps": 30}, {}, "fps"),
        ({"action": ("y", "x", "gripper")}, {}, "joints"),
        ({}, {"joints": {"action": [0, 1]}}, "pad_to"),
        ({}, {"pad_to": {"action": 3}}, "pad_to"),
        ({}, {"window": {"action": [0, 2]}}, "window"),
        ({}, {"resize": 8}, "resize"),
        ({}, {"normalize": {"action": "min_max"}}, "normalize"),
        ({"fps": 30, "action": "abc"}, {"fps": 10, "rename": {CAMERA: "wrist"}, "normalize": "imagenet"}, None),
    ],
)
def test_conventions_differ_only_where_an_argument_mends_it(tmp_path, robot, stored, options, argument):
    window = {"window": {"action": [0, 1]}}
    modules = [
        TrajectoryDataModule(train=robot, **window),
        TrajectoryDataModule(train=named_robot(tmp_path / "other", **stored), **window | options),
    ]
    first, second = (module.dataset("train").dataset for module in modules)
    own, theirs = first.conventions(), second.conventions()
    advice = {second.reconciled_by[name] for name in own.keys() & theirs.keys() if own[name] != theirs[name]}
    assert advice == ({argument} if argument else set())
    if argument:
        with pytest.raises(ConfigError, match="does not fit|differ"):
            CombinedDataModule(modules=modules).setup()


@pytest.mark.parametrize(
    ("stored", "mend", "expected"),
    [
        ({"action": ("gripper", "x", "y")}, {"joints": {"action": ["x", "y", "gripper"]}}, ACTIONS[:2, [1, 2, 0]]),
        ({"fps": 30}, {"fps": 10}, ACTIONS[[0, 3]]),
    ],
)
def test_a_checkpoint_refuses_a_set_of_another_order_or_rate_until_it_is_mended(
    tmp_path, robot, stored, mend, expected
):
    options = {"keys": ["action"], "window": {"action": [0, 1]}, "normalize": {"action": "min_max"}}
    trained = TrajectoryDataModule(train=robot, **options)
    checkpoint, other = checkpoint_of(trained), named_robot(tmp_path / "other", **stored)
    refusal = f"does not fit the checkpoint's training data.* Set {next(iter(mend))}"
    with pytest.raises(ConfigError, match=refusal):
        TrajectoryDataModule.load_from_checkpoint(checkpoint, train=None, test=other).setup()
    opened_first = TrajectoryDataModule(test=other, **options)
    opened_first.setup()
    with pytest.raises(ConfigError, match=refusal):
        opened_first.load_state_dict(torch.load(checkpoint)["TrajectoryDataModule"])

    mended = TrajectoryDataModule.load_from_checkpoint(checkpoint, train=None, test=other, **mend)
    np.testing.assert_allclose(mended.denormalize("action", whole(mended, "test")["action"][0]), expected, atol=1e-5)
    with pytest.raises(ConfigError, match="joints was None"):
        TrajectoryDataModule.load_from_checkpoint(checkpoint, joints={"action": ["y", "x", "gripper"]})


@pytest.mark.parametrize(
    ("action", "state"),
    [(("x", "y", "Gripper"), ("Y", "X")), (("X", "y", "gripper"), ("y", "x")), (("q", "Q", "gripper"), ("Q", "q"))],
)
def test_relative_pairs_joints_whatever_their_case(tmp_path, action, state):
    robot = named_robot(tmp_path, action, state)
    data = TrajectoryDataModule(train=robot, relative={"action": STATE}, absolute={"action": ["grip*"]})
    np.testing.assert_allclose(whole(data)["action"], ACTIONS - np.pad(STATES[:, ::-1], [(0, 0), (0, 1)]))


def test_relative_prefers_a_joint_of_the_same_case(tmp_path):
    robot = named_robot(tmp_path, action=("Q", "a", "b"), state=("q", "Q"))
    data = TrajectoryDataModule(train=robot, relative={"action": STATE}, absolute={"action": ["a", "b"]})
    np.testing.assert_allclose(whole(data)["action"][:, 0], ACTIONS[:, 0] - STATES[:, 1])


def test_another_case_hides_no_other_order_of_joints(tmp_path):
    sets = [named_robot(tmp_path / "a"), named_robot(tmp_path / "b", action=("Y", "X", "Gripper"))]
    with pytest.warns(UserWarning, match="as the numbers of"), pytest.raises(ConfigError, match="Set joints"):
        TrajectoryDataModule(train=sets).setup()
    batch = whole(TrajectoryDataModule(train=sets, joints={"action": ["x", "y", "gripper"]}))
    assert np.array_equal(batch["action"], np.concatenate([ACTIONS, ACTIONS[:, [1, 0, 2]]]))
