"""Windows, pictures, statistics and the choice of episodes."""

import shutil
from itertools import chain

import h5py
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from feedline import ConfigError, DataError
from feedline.datamodules import TrajectoryDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import trajectories as made
from support.trajectories import FORMATS, LENGTHS, TASKS, write_aloha, write_lerobot, write_robomimic

ROWS = np.arange(sum(LENGTHS))


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return write_robomimic(tmp_path_factory.mktemp("demos"))[0]


def whole(data, split="train", **options):
    return data.batch(split, range(len(data.dataset(split))), **options)


def channels_first(rows):
    return torch.from_numpy(made.pictures(rows)).movedim(-1, -3)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_what_was_written_packed_or_not(format, tmp_path):
    source, names = FORMATS[format](tmp_path / "set")
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    batch, packed = (whole(TrajectoryDataModule(train=source, pack=pack)) for pack in (False, True))
    assert plain(batch) == plain(packed) and before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert torch.equal(batch[names.action], torch.tensor(made.actions(ROWS)).float())
    assert torch.equal(batch[names.state], torch.tensor(made.states(ROWS)).float())
    assert torch.equal(batch[names.camera], channels_first(ROWS) / 255)
    assert batch["episode"].tolist() == np.arange(4).repeat(LENGTHS).tolist()
    assert batch["frame"].tolist() == [*chain(*map(range, LENGTHS))]
    tasks = TASKS if "LeRobot" in format else [TASKS[0] * (format == "LIBERO")] * 2
    assert batch["task"] == [tasks[episode % 2] for episode in batch["episode"]]


@pytest.mark.filterwarnings("ignore:A window needs")
@settings(max_examples=25)
@given(
    steps=st.lists(st.integers(-4, 4), min_size=1, max_size=5),
    seen=st.lists(st.integers(-2, 2), min_size=1, max_size=2),
    edges=st.sampled_from(["repeat", "zero", "drop"]),
    pack=st.booleans(),
)
def test_windows_equal_a_plain_loop(demos, steps, seen, edges, pack):
    window = {"actions": steps, "obs/camera": seen}
    batch = whole(TrajectoryDataModule(train=demos, window=window, edges=edges, dtype="uint8", pack=pack))
    samples = [(row, rows) for rows in made.rows_by_episode() for row in rows]
    if edges == "drop":
        samples = [(row, rows) for row, rows in samples if all(row + step in rows for step in steps + seen)]
    assert batch["obs/state"][:, 1].tolist() == [-row for row, _ in samples] and "obs/state_mask" not in batch
    for key, values_of in {"actions": lambda row: np.float32(made.actions(row)), "obs/camera": channels_first}.items():
        for sample, (row, rows) in enumerate(samples):
            for place, step in enumerate(window[key]):
                expected, is_real = values_of(np.clip(row + step, rows[0], rows[-1])), row + step in rows
                assert batch[f"{key}_mask"][sample, place] == is_real
                assert np.array_equal(batch[key][sample, place], expected * (is_real or edges == "repeat"))


def test_episodes_that_give_no_window_are_counted(demos):
    with pytest.warns(UserWarning, match="needs 6 frame.*2 of the 4 episodes are too short.*demo_0"):
        assert len(TrajectoryDataModule(train=demos, window={"actions": range(6)}, edges="drop").dataset("train")) == 6
    with pytest.raises(ConfigError, match="needs 10 frame.*longest of the 4 episodes.* has 9"):
        TrajectoryDataModule(train=demos, window={"actions": range(10)}, edges="drop").setup()


@pytest.mark.parametrize(("resize", "pack"), [(10, False), ((20, 13), True), (12, True)])
def test_resizing_and_the_centre_crop_equal_torchvisions(demos, resize, pack):
    options = {"resize": resize, "keep_aspect": resize == 10, "crop": (7, 10), "dtype": "uint8", "pack": pack}
    batch, resize = whole(TrajectoryDataModule(train=demos, **options)), (12, 12) if resize == 12 else resize
    reference = v2.Compose([v2.Resize(resize), v2.CenterCrop((7, 10)), v2.PILToTensor()])
    assert torch.equal(
        batch["obs/camera"], torch.stack([reference(PIL.Image.fromarray(each)) for each in made.pictures(ROWS)])
    )


def test_a_random_crop_is_shared_by_a_window_and_reaches_every_corner(demos):
    data = TrajectoryDataModule(train=demos, window={"obs/camera": [0, 1]}, crop=(14, 21), dtype="uint8")
    stored, corners = channels_first(np.array([5, 6])), [(top, left) for top in range(3) for left in range(4)]
    drawn = data.batch("train", [5] * 150, augment=True)["obs/camera"]
    found = [
        [at for at in corners if torch.equal(each, stored[..., at[0] :, at[1] :][..., :14, :21])] for each in drawn
    ]
    assert all(found) and {at for each in found for at in each} == set(corners)


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantiles"])
def test_normalising_uses_the_training_episodes_alone(demos, mode):
    options = {"window": {"actions": [0, 20]}, "edges": "zero", "normalize": {"actions": mode}, "subset": 2}
    data = TrajectoryDataModule(train=demos, val_fraction=0.25, **options)
    val = whole(data, "val")
    assert len(set(val["episode"].tolist())) == 1 and len(val["index"]) == LENGTHS[val["episode"][0]]
    trained, stored = made.actions(np.delete(ROWS, val["index"])), made.actions(val["index"].numpy())
    low, high = np.quantile(trained, [0.01, 0.99] if mode == "quantiles" else [0, 1], axis=0)[:, :2]
    scaled = (stored[:, :2] - low) / (high - low) * 2 - 1
    if mode == "mean_std":
        scaled = (stored - trained.mean(0))[:, :2] / trained.std(0)[:2]
    np.testing.assert_allclose(val["actions"][:, 0, :2], scaled, atol=1e-5)
    assert not val["actions"][:, 1].any() and not val["actions"][..., 2].any()  # the padding, and the constant
    np.testing.assert_allclose(data.denormalize("actions", val["actions"][:, 0]), stored, atol=1e-5)
    np.testing.assert_allclose(data.normalize("actions", stored), val["actions"][:, 0], atol=1e-5)


def test_pictures_are_normalised_by_channel(demos):
    data = TrajectoryDataModule(train=demos, normalize={"obs/camera": "mean_std"})
    stored, batch = channels_first(ROWS) / 255, whole(data)["obs/camera"]
    std, mean = torch.std_mean(stored, (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(batch, (stored - mean) / std)
    torch.testing.assert_close(data.denormalize("obs/camera", batch), stored)


def test_a_checkpoint_carries_the_statistics_to_a_machine_without_the_data(tmp_path):
    source, _ = write_robomimic(tmp_path / "set")
    options = {"normalize": {"actions": "min_max", "obs/state": "mean_std"}, "window": {"actions": range(2)}}
    data = TrajectoryDataModule(train=source, **options)
    quiet_trainer(max_steps=1, callbacks=[every_step(tmp_path / "run")]).fit(Probe(), data)
    expected, checkpoint = whole(data), tmp_path / "run/1.ckpt"
    shutil.rmtree(tmp_path / "set")
    deployed = TrajectoryDataModule.load_from_checkpoint(checkpoint, weights_only=True)
    torch.testing.assert_close(
        deployed.denormalize("obs/state", expected["obs/state"]).double().numpy(), made.states(ROWS), atol=1e-4, rtol=0
    )
    assert plain(deployed.statistics()) == plain(data.statistics())

    other, _ = write_robomimic(tmp_path / "other", LENGTHS[:1])
    with pytest.raises(ConfigError, match="needs the statistics of 'actions'. Give the DataModule train"):
        whole(TrajectoryDataModule(test=other, **options), "test")
    for train in (None, other):
        tested = TrajectoryDataModule(train=train, predict=other, **options)
        quiet_trainer().predict(Probe(), tested, ckpt_path=checkpoint)
        assert torch.equal(whole(tested, "predict")["actions"], expected["actions"][:5])


def test_masks_and_numbers_choose_episodes_for_each_split(demos):
    data = TrajectoryDataModule(train=demos, val=demos, test=demos, episodes={"train": "train", "val": range(2, 3)})
    chosen = [np.unique(data.field(split, "episode")).tolist() for split in ("train", "val", "test")]
    assert chosen == [[0, 3], [2], [1]]


def test_several_sets_make_one_split(tmp_path):
    first, _ = write_lerobot(tmp_path / "set_2", version="v2.1", video=False)
    write_lerobot(tmp_path / "set_10", (2, 4), version="v3.0", video=True)
    data = TrajectoryDataModule(
        train=tmp_path, window={"action": [0, 1]}, episodes=[3, 4, 5], dtype="uint8", pack=False
    )
    batch = whole(data)
    assert batch["episode"].tolist() == [3] * 7 + [4] * 2 + [5] * 4 and data.field("train", "source").sum() == 6
    assert batch["action"][5:9, 1, 0].tolist() == [23, 23, 1, 1] and batch["task"][6:10:3] == [TASKS[1]] * 2
    assert torch.equal(batch[made.CAMERA], channels_first(np.r_[17:24, :6]))
    with pytest.raises(ConfigError, match="in the source twice"):
        TrajectoryDataModule(train=[tmp_path, first]).setup()


def test_episodes_are_in_the_order_of_their_numbers(tmp_path):
    write_aloha(tmp_path, [1] * 12)
    batch = whole(TrajectoryDataModule(train=f"{tmp_path}/*.hdf5"))
    assert batch["episode"].tolist() == batch["action"][:, 0].tolist() == list(range(12))


def test_keys_that_sets_do_not_share_are_named(tmp_path):
    paths = [write_robomimic(tmp_path / name)[0] for name in "ab"]
    for width, path in enumerate(paths, 1):
        with h5py.File(path, "r+") as file:
            for demo in file["data"].values():
                demo["states"] = np.zeros((len(demo["actions"]), width))
                demo["rewards"] = np.full(len(demo["actions"]), [1, 0.5][width - 1])
                demo["obs/depth"] = np.arange(len(demo["actions"]))[:, None, None] + np.zeros((40, 40))
    with pytest.warns(UserWarning, match=r"left out: 'states', as it has float32 \[1\] in .* and float32 \[2\] in"):
        batch = TrajectoryDataModule(train=paths, window={"obs/depth": [1]}, pack=False).batch("train", [0, 26])
    assert batch["rewards"].tolist() == [1, 0.5] and batch["obs/depth"][:, 0, 0, 0].tolist() == [1, 3]
    with pytest.raises(ConfigError, match="'states' cannot be served"):
        TrajectoryDataModule(train=paths, keys=["states"]).setup()


def test_shuffling_by_blocks_does_not_depend_on_the_pack(tmp_path):
    source, _ = made.write_zarr(tmp_path)
    epochs = [
        plain(list(TrajectoryDataModule(train=source, shuffle="blocks", pack=pack).train_dataloader()))
        for pack in (False, True)
    ]
    assert epochs[0] == epochs[1]


def test_a_changed_file_renews_the_index_and_the_pack_and_refuses_the_resume(tmp_path):
    source, _ = write_robomimic(tmp_path / "set")
    quiet_trainer(max_steps=1, callbacks=[every_step(tmp_path / "run")]).fit(
        Probe(), TrajectoryDataModule(train=source)
    )
    with h5py.File(source, "r+") as file:
        file["data/demo_0/actions"][0], file["data/demo_0/obs/camera"][0] = 7, 255
    batch = TrajectoryDataModule(train=source).batch("train", [0])
    assert (batch["actions"] == 7).all() and (batch["obs/camera"] == 1).all()
    with pytest.raises(ConfigError, match="data was"):
        quiet_trainer(max_steps=2).fit(Probe(), TrajectoryDataModule(train=source), ckpt_path=tmp_path / "run/1.ckpt")


def test_previews_play_the_window_under_its_instruction(tmp_path):
    source, _ = write_lerobot(tmp_path, version="v2.1", video=False)
    window, normalize = {"action": range(4), made.CAMERA: [-1, 0]}, {made.CAMERA: "mean_std"}
    data = TrajectoryDataModule(train=source, window=window, normalize=normalize)
    first, second = data.preview(batch := data.batch("train", [2, 6])).values()
    assert second.caption == f"episode 1, frame 1: {TASKS[1]}" and len(first.frames) == 5
    for moment, row in {0: 1, 1: 2, 4: 2}.items():  # the top left pixel lies under one line of text
        assert first.frames[moment, :, 21, 0].tolist() == pytest.approx(made.pictures(row)[0, 0].tolist(), abs=2)
    assert not np.array_equal(first.frames[2], first.frames[3])  # only the plot moves
    assert list(data.preview(batch | {"action": batch["action"].flatten(1)})) == ["fields"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keys": ["action"]}, ConfigError, "'action' cannot be served, as .*demos.hdf5 has no such key.*'actions'"),
        ({"window": {"state": [0]}}, ConfigError, "'state' cannot be served"),
        ({"window": {"actions": 16}}, ConfigError, r"such as range\(16\)"),
        ({"window": {"actions": [-0.1, 0.0]}}, ConfigError, "For times in seconds"),
        ({"window": {"actions": range(10**9)}}, ConfigError, "above the limit of 4,096"),
        ({"episodes": "val"}, ConfigError, "mask 'val', which .*demos.hdf5 lacks. It has 'train', 'valid'"),
        ({"episodes": [3, 9]}, ConfigError, "asks for 9, .*numbered from 0 to 3"),
        ({"episodes": 3}, ConfigError, "list of episode numbers"),
        ({"episodes": {"val": "valid"}}, ConfigError, "Give val=... too"),
        ({"normalize": {"actions": "minmax"}}, ConfigError, "must be one of 'mean_std'"),
        ({"normalize": {"obs/camera": "min_max"}, "dtype": "uint8"}, ConfigError, "dtype='uint8'"),
        ({"crop": 17}, ConfigError, "does not fit in the 16x24 pictures of 'obs/camera'"),
        ({"train": "."}, DataError, "no set of demonstrations"),
    ],
)
def test_wrong_arguments(demos, options, error, message):
    with pytest.raises(error, match=message):
        TrajectoryDataModule(**{"train": demos} | options).setup()
