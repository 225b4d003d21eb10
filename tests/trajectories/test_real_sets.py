"""Sets that the upstream programs wrote, against the windows that their own readers gave."""

import json

import numpy as np
import pytest
import torch
import wandb
import yaml

from feedline import DataError
from feedline.cli import main
from feedline.datamodules import TrajectoryDataModule
from feedline.examples.action_chunking import ChunkPolicy
from feedline.testing.probe import quiet_trainer
from support.wandb_runs import history

both_ways = pytest.mark.parametrize("pack", [False, True])


@pytest.fixture
def sets(real_data):
    return real_data / "trajectories"


def expected_of(sets, name):
    with np.load(sets / "expected" / f"{name}.npz") as stored:
        expected = dict(stored)
    return expected, json.loads(expected.pop("config", np.array("{}")).item())


def everything(source, **options):
    """All samples, from shuffled batches, so that frames are found out of order."""
    data = TrajectoryDataModule(train=source, dtype="uint8", batch_size=37, **options)
    batches = list(data.train_dataloader())
    joined = {key: np.concatenate([np.asarray(batch[key]) for batch in batches]) for key in batches[0]}
    return {key: values[np.argsort(joined["index"])] for key, values in joined.items()}


def assert_numbers(found, expected):
    kind = {"f": np.float32, "b": bool}.get(expected.dtype.kind, np.int64)
    np.testing.assert_array_equal(found, expected.astype(kind), strict=True)


def assert_pictures(found, expected, name, levels=0):
    """`found` has its channels where `expected` has."""
    channels = -1 if found.shape[-1] == 3 else -3
    assert np.abs(found[expected["pixel_items"]].astype(int) - expected[name]).max() <= levels
    means = np.moveaxis(found, channels, -1).mean((-3, -2))
    np.testing.assert_allclose(means, expected[f"{name}.channel_mean"], atol=levels / 2 + 1e-2)


def barcodes(pictures):
    bars = pictures[..., 4:12, :].reshape(*pictures.shape[:-2], 8, 8, -1).mean((-4, -3, -1)) > 127
    return bars @ 2 ** np.arange(8)


@both_ways
@pytest.mark.parametrize(
    "name",
    ["v21_video", "v30_video", "v30_video_episodes_1_4", "v21_pusht_image", "v30_pusht_image", "v30_pusht_video"],
)
def test_lerobot(sets, name, pack):
    expected, config = expected_of(sets, f"lerobot_{name}")
    window = {key: [round(time * config["fps"]) for time in times] for key, times in config["delta_timestamps"].items()}
    source = sets / f"lerobot_{name.removesuffix('_episodes_1_4')}"
    found = everything(source, window=window, episodes=config["episodes"], pack=pack)
    assert found["task"].tolist() == expected.pop("task").tolist()
    assert_numbers(found["episode"], expected["episode_index"])
    assert_numbers(found["frame"], expected["frame_index"])
    for key, values in expected.items():
        if key.endswith("_is_pad"):
            assert_numbers(found[key.replace("_is_pad", "_mask")], ~values)
        elif key.endswith(".barcode"):
            assert_numbers(barcodes(found[key.removesuffix(".barcode")]), values)
        elif f"{key}.channel_mean" in expected:
            assert_pictures(found[key], expected, key, levels=3 * ("video" in name))
        elif not key.endswith((".channel_mean", "pixel_items")) and key != "index":
            assert_numbers(found[key], values)


@both_ways
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("robomimic_low_dim_train_padded", "robomimic/lift_low_dim.hdf5"),
        ("robomimic_low_dim_all_unpadded", "robomimic/lift_low_dim.hdf5"),
        ("robomimic_image_padded", "robomimic/lift_image.hdf5"),
        ("libero_layout_padded", "libero_layout"),
    ],
)
def test_robomimic_and_libero(sets, name, source, pack):
    expected, config = expected_of(sets, name)
    keys = [key for key in expected if not key.endswith(("demo", "pixel_items", "pad_mask", "channel_mean"))]
    window = {key.replace(".", "/"): range(1 - config.get("frame_stack", 1), config["seq_length"]) for key in keys}
    edges = "repeat" if config.get("pad_seq_length", True) else "drop"
    options = {"keys": list(window), "window": window, "edges": edges, "episodes": config.get("filter_by_attribute")}
    found = everything(sets / source, pack=pack, **options)
    assert [f"demo_{number}" for number in found["episode"]] == expected["demo"].tolist()
    assert set(found["task"]) == {"lift the red cube" if "libero" in name else ""}
    for key, stored in zip(keys, window, strict=True):
        assert_numbers(found[f"{stored}_mask"], expected["pad_mask"][..., 0])
        if f"{key}.channel_mean" in expected:
            pictures = np.moveaxis(found[stored], -3, -1)
            assert_pictures(pictures[:, :, ::-1] if "libero" in name else pictures, expected, key)
        else:
            assert_numbers(found[stored], expected[key])


@both_ways
def test_compressed_aloha(sets, pack):
    expected, found = expected_of(sets, "aloha_compressed")[0], everything(sets / "aloha_compressed", pack=pack)
    assert list(dict.fromkeys(found["episode"])) == [0, 1, 10] and "compress_len" not in found
    for name, values in expected.items():
        episode, key = name.removeprefix("episode_").split(".")
        own = found["episode"] == int(episode)
        if key.startswith("cam"):
            np.testing.assert_array_equal(
                found[f"observations/images/{key}"][own][[0, -1]].transpose(0, 2, 3, 1), values
            )
        else:
            assert_numbers(found[key if key == "action" else f"observations/{key}"][own], values)


@pytest.mark.parametrize("name", ["sim.episode_0", "sim.episode_1", "real.episode_0"])
def test_acts_windows(sets, name):
    expected = {key.removeprefix(f"{name}."): each for key, each in expected_of(sets, "aloha_act_windows")[0].items()}
    source, length = sets / ("aloha_sim" if "sim" in name else "aloha_compressed"), len(expected["qpos"])
    found = everything(source, episodes=[int(name[-1])], window={"action": range(length)}, edges="zero")
    starts = np.arange(length) if "sim" in name else np.maximum(np.arange(length) - 1, 0)
    assert_numbers(found["observations/qpos"], expected["qpos"])
    assert_numbers(found["action"][starts], expected["action"])
    assert_numbers(found["action_mask"][starts], ~expected["is_pad"])


@both_ways
@pytest.mark.parametrize(("name", "source"), [("pusht_zarr", "pusht.zarr"), ("umi_layout", "umi_layout.zarr.zip")])
def test_diffusion_policy_and_umi(sets, name, source, pack):
    expected, config = expected_of(sets, name)
    keys = [key for key in expected if not key.endswith(("indices", "pixel_items", "channel_mean"))]
    steps = range(-config["pad_before"], config["sequence_length"] - config["pad_before"])
    data = TrajectoryDataModule(train=sets / source, window=dict.fromkeys(keys, steps), dtype="uint8", pack=pack)
    first_row, _, padded, _ = expected["indices"].T
    found = data.batch("train", first_row - padded + config["pad_before"])
    for key in keys:
        if f"{key}.channel_mean" in expected:
            assert_pictures(found[key].movedim(-3, -1).numpy(), expected, key, levels="umi" in name)
        else:
            assert_numbers(found[key].numpy(), expected[key])


def test_a_mask_that_names_absent_demos(sets):
    with pytest.warns(UserWarning, match="'train' of .*lift_image.hdf5 names demo_.*which the file lacks"):
        assert set(everything(sets / "robomimic/lift_image.hdf5", episodes="train")["episode"]) <= {1, 2, 3}


def test_the_real_arm_serves_states_and_actions_without_its_videos(sets):
    source = sets / "lerobot_v30_so101_no_videos"
    with pytest.raises(DataError, match=r"front/chunk-000/file-000.mp4, of episode 0, is missing.*keys=\['action'"):
        TrajectoryDataModule(train=source).setup()
    data = TrajectoryDataModule(train=source, keys=["action", "observation.state"])
    assert len(data.dataset("train")) == 1492
    upstream = json.loads((source / "meta/stats.json").read_text())
    for key, statistics in data.statistics().items():
        for part in ("mean", "std", "min", "max"):
            torch.testing.assert_close(statistics[part], torch.tensor(upstream[key][part]), rtol=1e-3, atol=1e-3)


def test_the_real_arm_trains(sets, capsys):
    assert main(["inspect", str(sets / "lerobot_v30_so101_no_videos")]) == 0
    printed = capsys.readouterr().out
    for fact in ("4, with 1,492 frames at 30", "'Pick the orange cube", "key action: float32 [6]", "top: left out"):
        assert fact in printed
    config = yaml.safe_load(printed)
    data, policy = TrajectoryDataModule(**config["data"]["init_args"]), ChunkPolicy(**config["model"]["init_args"])
    [before] = quiet_trainer().validate(policy, data, verbose=False)
    quiet_trainer(max_steps=80, limit_val_batches=0).fit(policy, data)
    [after] = quiet_trainer().validate(policy, data, verbose=False)
    assert after["val/error"] < before["val/error"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("held_out", range(4))
def test_the_example_beats_staying_in_place_on_each_held_out_episode(sets, held_out):
    options = [f"--data.train={sets / 'pusht.zarr'}", "--data.val_fraction=null", f"--data.fold=[{held_out},4]"]
    assert main(["fit", "--config=pusht", "--trainer.enable_progress_bar=false", *options]) == 0
    wandb.finish()
    last = [row for row in history("runs") if "val/error" in row][-1]
    print(last)
    assert last["val/error"] < last["val/error_of_staying"]
