import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode, functional

from feedline import DataError
from feedline.cli import main
from feedline.datamodules import EpisodeDataModule
from feedline.datamodules.episodes import generate_episodes
from feedline.workers import map_on_processes
from support.episodes import STORED_CAMERAS, episode_items, save_npy, write_root


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(
    ("root", "steps", "side"), [("npy_128", 1, 128), ("npy_16", 3, 16), ("dat_16", 3, 16), ("lmdb_16", 3, 16)]
)
def test_samples_written_by_old_torch_give_their_formulas(real_data, root, steps, side, pack):
    folder = real_data / "episodes/SYNTHETIC_format_samples"
    options = {"instructions": folder / "instructions.pkl", "max_episode_length": 4, "trajectories": True}
    batch = {
        key: value[0]
        for key, value in EpisodeDataModule(train=folder / root, pack=pack, **options).batch("train", [0]).items()
    }
    t, n, c, y, x = np.meshgrid(range(steps), [2, 0, 1], range(3), range(side), range(side), indexing="ij")
    colours = torch.tensor((50 * t + 20 * n + 3 * y + x + 85 * c) % 256).float()
    assert torch.equal(batch["rgbs"][:steps, :, :3], 2 * (colours / 255 - 0.5))
    assert torch.equal(batch["pcds"][:steps], torch.tensor(t + n / 4 + c / 16 + y / 256 + x / 1024).float())
    marked = (x == t + 1) & (y == 2 * n + 5) & ~((n == 2) & (t == 1))
    assert torch.equal(batch["rgbs"][:steps, :, 3], torch.tensor(marked[:, :, 0]).float())
    poses = torch.tensor([[k / 8, -k / 8, 1, 0, 1, 0, 0, 1 - k % 2] for k in range(steps + 1)])
    assert torch.equal(batch["gripper"][:steps], poses[:-1]) and torch.equal(batch["action"][:steps], poses[1:])
    for step in range(steps):
        stored = poses[[step] * (step + 1 if root == "dat_16" else 1) + [step + 1]]
        assert torch.equal(batch["trajectory"][step, : batch["trajectory_length"][step]], stored)
    assert batch["frame_id"].tolist() == [*range(steps), *[-1] * (4 - steps)]
    assert batch["padding_mask"].tolist() == [step < steps for step in range(4)]
    assert not any(batch[key][steps:].any() for key in ("rgbs", "pcds", "action", "gripper", "trajectory"))
    assert (batch["task"], batch["variation"]) == ("reach_target" if steps == 1 else "pick_up_cup", 0)
    assert batch["instr"].shape == (53, 512) and batch["instr"].unique().item() in (
        (0, 1) if steps == 1 else (10, 11, 12)
    )


def recipe(images, scale, top, left):
    height, width = images.shape[-2:]
    rows, columns = int(height * scale), int(width * scale)
    resized = functional.resize(images.flatten(0, 1), [rows, columns], InterpolationMode.NEAREST)
    padded = functional.pad(resized, [0, 0, max(width - columns, 0), max(height - rows, 0)], padding_mode="reflect")
    return functional.crop(padded, top, left, height, width).view_as(images)


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(6, 40), st.integers(6, 40) | st.sampled_from([16, 32, 48])),
    scale=st.floats(0.7, 1.3),
    seed=st.integers(0, 99),
)
def test_augmentation_is_torchvisions_and_keeps_one_mark(tmp_path_factory, size, scale, seed):
    root = tmp_path_factory.mktemp("root")
    items = episode_items(2, size, seed)
    for observation in items[1]:  # the points say which stored pixel they are
        observation[:, 1, :2] = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij")).float()
    save_npy(root / "task+0/ep0.npy", items)
    data = EpisodeDataModule(train=root, cameras=STORED_CAMERAS, rescale=(scale, scale), seed=seed, pack=False)
    batch, stored = data.batch("train", [0], augment=True), torch.stack(items[1])
    offsets = itertools.product(*(range(max(int(side * scale) - side, 0) + 1) for side in size))
    found = next(at for at in offsets if torch.equal(recipe(stored[:, :, 1], scale, *at), batch["pcds"][0]))
    assert torch.equal(batch["rgbs"][0, :, :, :3], recipe(stored[:, :, 0], scale, *found))

    for step, (camera, name) in itertools.product(range(2), enumerate(STORED_CAMERAS)):
        wanted, shown = torch.tensor(items[3][step][name][::-1]), batch["pcds"][0, step, camera, :2].permute(1, 2, 0)
        marks = batch["rgbs"][0, step, camera, 3] == 1
        in_view = wanted.min() >= 0 and (scale < 1 or (shown == wanted).all(2).any())
        assert marks.sum() == in_view and ((shown[marks] - wanted).abs() <= (scale < 1)).all()


def test_scales_and_phrasings_vary_in_training_only(tmp_path):
    write_root(tmp_path, [1], size=(16, 16))
    (tmp_path / "words.pkl").write_bytes(pickle.dumps({"task": {0: torch.arange(3.0)[:, None, None].expand(3, 2, 4)}}))
    data = EpisodeDataModule(train=tmp_path, instructions=tmp_path / "words.pkl")
    training, evaluation = data.batch("train", [0] * 60, augment=True), data.batch("train", [0] * 60)
    assert training["instr"].unique().tolist() == [0, 1, 2] and len(training["pcds"].unique(dim=0)) > 12
    assert len(evaluation["instr"].unique()) == 1 and len(evaluation["pcds"].unique(dim=0)) == 1


def test_hiveformers_own_arguments_and_the_instruction_in_previews(tmp_path):
    write_root(tmp_path, [1]), write_root(tmp_path, [1], "task+1")
    words = {"task": {1: torch.arange(3.0)[:, None, None].expand(3, 2, 4)}}
    (tmp_path / "words.pkl").write_bytes(pickle.dumps(words))
    texts = ["grasp it", "take it"]
    own = EpisodeDataModule(
        train=tmp_path, taskvars=[("task", 1)], instructions=words, instruction_texts={"task": {1: texts}}
    )
    stored = EpisodeDataModule(train=tmp_path, taskvars=["task+1"], instructions=tmp_path / "words.pkl")
    seen = set()
    for number in range(12):
        batch, expected = (data.batch("train", [0], augment=True, pass_number=number) for data in (own, stored))
        assert torch.equal(batch["instr"], expected["instr"]) and batch["variation"] == 1
        seen.add(drawn := int(batch["instr"].max()))
        assert own.preview(batch)["video"].caption == f"task+1: {[*texts, 'phrasing 2'][drawn]}"
    assert seen == {0, 1, 2}
    with pytest.raises(ValueError, match="the dict of instructions has no instructions for 'task\\+0'"):
        EpisodeDataModule(train=tmp_path, instructions=words).setup()


@pytest.mark.parametrize("lossless", [True, False])
def test_chunks_and_the_descendants_options(tmp_path, lossless):
    episodes = write_root(tmp_path, [5, 1])
    if not lossless:
        episodes[1][1][0][:, 0] *= 0.3
        save_npy(tmp_path / "task+0/ep1.npy", episodes[1])
    options = {"unit_rgb": True, "gripper_map": False, "ragged": True, "cameras": ["wrist", "left_shoulder"]}
    data = EpisodeDataModule(train=tmp_path, max_episode_length=2, **options)
    batch = data.batch("train", range(4))
    assert list(batch) == ["index", "rgbs", "pcds", "action", "gripper", "frame_id", "task", "variation"]
    assert [ids.tolist() for ids in batch["frame_id"]] == [[0, 1], [2, 3], [4], [0]]
    stored = torch.stack(episodes[0][1] + episodes[1][1])[:, [2, 0]]
    assert torch.equal(batch["rgbs"].values, stored[:, :, 0] / 2 + 0.5) and torch.equal(
        batch["pcds"].values, stored[:, :, 1]
    )
    assert data.preview(batch)["video"].frames.shape[0] == 2
    with pytest.raises(DataError, match=r"ep0.npy has 5 steps, above max_episode_length=2"):
        EpisodeDataModule(train=tmp_path, max_episode_length=2, too_long="error").setup()


def test_chunks_of_an_episode_are_held_out_together(tmp_path):
    write_root(tmp_path, [4] * 4)
    data = EpisodeDataModule(train=tmp_path, max_episode_length=2, val_fraction=0.25)
    assert data.batch("val", [0, 1])["frame_id"].tolist() == [[0, 1], [2, 3]]


def test_roots_taskvars_and_the_first_episodes_by_number(tmp_path):
    for root, taskvar, number in itertools.product("abc", ("x+2", "x+10", "y+0"), (2, 9, 10)):
        save_npy(tmp_path / root / taskvar / f"ep{number}.npy", episode_items(number, (1, 1)))
    data = EpisodeDataModule(
        train=[tmp_path / "a", tmp_path / "b"],
        val={"one": tmp_path / "c"},
        taskvars=["y+0", "x+10"],
        max_episodes_per_taskvar=2,
    )
    batch = data.batch("train", range(len(data.dataset("train"))))
    assert batch["padding_mask"].sum(1).tolist() == [2, 9] * 4 and len(data.dataset("val/one")) == 4
    assert (batch["task"], batch["variation"].tolist()) == (list("xxyy" * 2), [10, 10, 0, 0] * 2)


def test_the_cache_keeps_the_latest_within_its_bytes(tmp_path):
    write_root(tmp_path, [2] * 4, size=(32, 32))
    data = EpisodeDataModule(train=tmp_path, pack=False, cache_bytes=200_000, num_workers=0)
    expected = data.batch("train", [1, 0])["pcds"]
    for file in tmp_path.glob("*/*"):
        file.unlink()
    assert torch.equal(data.batch("train", [1, 0])["pcds"], expected) and data.reader.cache.currsize <= 200_000
    with pytest.raises(DataError, match="ep3.npy"):
        data.batch("train", [3])


def test_a_worker_shares_the_cache_and_adds_nothing_to_it(tmp_path):
    write_root(tmp_path, [2] * 4, size=(32, 32))
    data = EpisodeDataModule(train=tmp_path, pack=False, cache_bytes=200_000, num_workers=0)
    expected = data.batch("train", range(4))["pcds"]
    kept = list(data.reader.cache)
    next(tmp_path.glob("*/ep3.npy")).unlink()

    def build(indices):
        return data.batch("train", indices)["pcds"], list(data.reader.cache) == kept

    [(points, keeps_the_same)] = map_on_processes(build, [[2, 3, 1, 0]], 1)
    assert torch.equal(points, expected[[2, 3, 1, 0]]) and keeps_the_same


def test_generated_cameras_see_the_gripper_at_its_mark(tmp_path):
    generate_episodes(tmp_path / "made", 3, size=96, format="dat")
    batch = EpisodeDataModule(train=tmp_path / "made", ragged=True, trajectories=True).batch("train", range(6))
    step, camera, y, x = batch["rgbs"].values[:, :, 3].nonzero().T
    gaps = (batch["pcds"].values[step, camera, :, y, x] - batch["gripper"].values[step, :3]).norm(dim=1)
    assert len(step) > 2 * len(batch["gripper"].values) and torch.allclose(gaps, torch.tensor(0.025), atol=1e-4)
    assert torch.equal(batch["trajectory"].values[:, 0], batch["gripper"].values)


def test_from_generate_through_inspect_to_training(capsys, tmp_path):
    assert main(["generate", "episodes", "made", "--episodes=5", "--size=8", "--format=pkl"]) == 0
    capsys.readouterr()
    assert main(["inspect", "made"]) == 0
    (tmp_path / "config.yaml").write_text(printed := capsys.readouterr().out)
    assert "episodes: 10: 5 of synthetic_reach+0" in printed and "video.gif" in printed
    quick = ["--trainer.fast_dev_run=true", "--trainer.logger=false", "--trainer.accelerator=cpu"]
    assert main(["fit", "--config", str(tmp_path / "config.yaml"), *quick]) == 0
