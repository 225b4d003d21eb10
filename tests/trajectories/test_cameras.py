"""Augmenting cameras, and the depth maps that go with them."""

import random

import albumentations as A
import numpy as np
import PIL.Image
import PIL.ImageEnhance
import PIL.ImageOps
import pytest
import torch
from torchvision.transforms import v2

from feedline import ConfigError, WholeSample
from feedline.datamodules import TrajectoryDataModule
from feedline.testing import plain
from support.robots import whole, with_depth, write_demos
from support.serving import checkpoint_of

TOP, WRIST, DEPTH = "obs/top_image", "obs/wrist_image", "obs/top_depth"
IMAGENET = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return with_depth(tmp_path_factory.mktemp("set") / "demos.hdf5")


def dimmed(picture):
    return PIL.ImageEnhance.Brightness(picture).enhance(random.uniform(0.2, 0.9))


@pytest.mark.parametrize(
    "augment", [v2.ColorJitter((0.2, 0.9)), A.RandomBrightnessContrast((0, 0), (-0.8, -0.1), p=1), dimmed]
)
def test_a_window_has_one_draw_and_each_camera_and_sample_its_own(stored, augment):
    path, pixels = stored
    data = TrajectoryDataModule(train=path, window={TOP: [0, 1], WRIST: [0, 1]}, augment=augment, dtype="uint8")
    batch = data.batch("train", [0, 0, 0], augment=True)
    gains = torch.stack([batch[key].float().mean((2, 3, 4)) for key in (TOP, WRIST)]).numpy() / pixels[:2].mean(
        (1, 2, 3)
    )
    assert np.allclose(gains[..., 0], gains[..., 1], atol=1e-3) and gains.max() < 0.95
    assert len(np.unique(gains[..., 0].round(3))) == 6
    assert np.array_equal(batch[DEPTH][0], pixels[0, ..., 0] + 1000.0)
    assert np.array_equal(data.batch("train", [0])[TOP][0], pixels[:2].transpose(0, 3, 1, 2))


def test_it_runs_after_the_crop_and_before_normalising_and_zeroing(stored):
    path, pixels = stored
    options = {"window": {WRIST: [-1, 0]}, "edges": "zero", "crop": 20, "normalize": "imagenet"}
    batch = TrajectoryDataModule(train=path, eval_augment=PIL.ImageOps.invert, **options).batch("train", [0])
    expected = IMAGENET(torch.from_numpy(255 - pixels[0, 10:30, 14:34]).permute(2, 0, 1) / 255)
    assert torch.equal(batch[WRIST][0, 1], expected) and torch.equal(batch[TOP][0], expected)
    assert not batch[WRIST][0, 0].any()


def test_batches_depend_on_neither_workers_nor_the_pack(stored):
    options = {"augment": [v2.RandomAffine(20), dimmed], "keys": [WRIST], "window": {WRIST: [-1, 0]}, "batch_size": 2}
    epochs = [
        plain(list(TrajectoryDataModule(train=stored[0], num_workers=workers, pack=pack, **options).train_dataloader()))
        for workers, pack in ((0, False), (2, True))
    ]
    assert epochs[0] == epochs[1]


def test_a_whole_sample_can_mirror_the_actions_with_the_cameras(stored):
    def mirrored(sample):
        flipped = {key: sample[key].flip(-1) for key in (TOP, WRIST, DEPTH)}
        return sample | flipped | {"actions": -sample["actions"], "task": "left", "mirrored": True}

    options = {"train": stored[0], "normalize": {"actions": {"mean": 1, "std": 2}}}
    before, after = (
        whole(TrajectoryDataModule(**options, eval_augment=each)) for each in (None, WholeSample(mirrored))
    )
    assert all(torch.equal(after[key], before[key].flip(-1)) for key in (TOP, WRIST, DEPTH))
    assert torch.allclose(after["actions"], -before["actions"] - 1)
    assert after["task"] == ["left"] * 6 and after["mirrored"].all()


@pytest.mark.parametrize(
    ("shape", "dtype", "augment"),
    [
        ((40, 48), "float32", None),
        ((40, 48, 1), "uint16", [v2.RandomHorizontalFlip(), v2.RandomCrop(24, padding=4)]),
        ((1, 40, 48), "float32", A.Compose([A.VerticalFlip(), A.RandomRotate90()])),
    ],
)
def test_a_depth_map_stays_on_its_camera(tmp_path, shape, dtype, augment):
    path, _ = with_depth(tmp_path / "a.hdf5", shape, dtype)
    options = {"window": {TOP: [0, -1], DEPTH: [0]}, "crop": 24, "dtype": "uint8", "augment": augment}
    batch = TrajectoryDataModule(train=path, **options).batch("train", [2] * 8, augment=True)
    assert batch[DEPTH].shape == (8, 1, *(min(side, 24) for side in shape))
    assert batch[DEPTH].dtype == (torch.int64 if dtype == "uint16" else torch.float32)
    red = batch[TOP][:, 0, 0].long()
    assert torch.equal(batch[DEPTH].reshape(8, 24, 24).long(), torch.where(red == 0, 0, red + 1000))
    assert len(red.unique(dim=0)) > 4


def test_depth_is_resized_by_nearest_values_and_scaled_as_a_whole(tmp_path):
    depth = np.random.default_rng(0).uniform(1, 3, (6, 48, 40)).astype(np.float32)
    depth[:, 5, 5] = np.inf
    path = write_demos(tmp_path / "a.hdf5", obs__depth=depth)
    resized = [np.asarray(PIL.Image.fromarray(each).resize((16, 16), PIL.Image.Resampling.NEAREST)) for each in depth]
    assert np.array_equal(whole(TrajectoryDataModule(train=path, resize=16))["obs/depth"], resized)
    assert np.array_equal(whole(TrajectoryDataModule(train=path, resize=16, depth_maps=[]))["obs/depth"], depth)
    data = TrajectoryDataModule(train=path, resize=16, normalize={"obs/*": "mean_std"})
    assert data.statistics()["obs/depth"]["mean"].tolist() == pytest.approx([depth[np.isfinite(depth)].mean()])
    shown = data.preview(data.batch("train", [0]))["window_0"].frames[0, :, 30:150, :140]
    assert np.array_equal(shown[0], shown[1]) and shown.std() > 30


def test_a_checkpoint_from_before_depth_maps_and_texts_keeps_its_batches(tmp_path):
    path, _ = with_depth(tmp_path / "a.hdf5", who=np.array([b"me"] * 6))
    data = TrajectoryDataModule(train=path, crop=24)
    state = torch.load(checkpoint_of(data))["TrajectoryDataModule"]
    assert whole(data)[DEPTH].shape == (6, 24, 24) and whole(data)["who"] == ["me"] * 6
    del state["settings"]["depth_maps"], state["settings"]["serves_texts"], state["processor"]
    data.load_state_dict(state)
    with pytest.warns(UserWarning, match="left out: 'who'"):
        assert whole(data)[DEPTH].shape == (6, 40, 48) and "who" not in whole(data)


def jitter(batch):
    return batch | {WRIST: v2.RandomApply([v2.ColorJitter(0.1)])(batch[WRIST])}


def jitter_and_normalise_again(batch, generator):
    return {"cameras": IMAGENET(v2.functional.adjust_contrast(batch[WRIST], 1.1))}


def jitter_between_units(batch):
    mean, std = (torch.tensor(each)[:, None, None] for each in (IMAGENET.mean, IMAGENET.std))
    return batch | {WRIST: IMAGENET(v2.ColorJitter(0.4)(batch[WRIST] * std + mean))}


def drop_camera(batch):
    return batch | {WRIST: batch[WRIST] * (torch.rand(()) < 0.5)}


def test_a_transform_that_clamps_normalised_cameras_is_refused_and_others_are_not(stored):
    options = {"train": stored[0], "keys": [TOP, WRIST], "val_fraction": None}
    for transform in (jitter, jitter_and_normalise_again):
        with pytest.raises(ConfigError, match=f"transform gets '{WRIST}' normalised.* Give it to augment"):
            TrajectoryDataModule(**options, normalize="imagenet", transform=transform).setup()
    with pytest.raises(ConfigError, match="Give it to eval_augment"):
        TrajectoryDataModule(test=stored[0], normalize="imagenet", eval_transform=jitter).setup()
    TrajectoryDataModule(**options, normalize={TOP: "imagenet"}, transform=jitter).setup()
    for transform in (jitter_between_units, drop_camera):
        TrajectoryDataModule(**options, normalize="imagenet", transform=transform).setup()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": PIL.ImageOps.mirror}, f"moves pixels .*'{DEPTH}' would stay behind"),
        ({"augment": v2.RandomCrop(8)}, "frame 0 of demo_0 .* 8x8 pixels"),
        ({"augment": [v2.ToDtype(torch.float32, scale=True)], "keys": [WRIST]}, "Leave normalising"),
        ({"augment": v2.ColorJitter(0.1), "keys": ["actions"]}, "none is read"),
        ({"augment": "jitter"}, "augment takes a transform"),
        ({"depth_maps": ["actions"]}, "no key of \\[H, W\\] numbers"),
        ({"depth_maps": DEPTH}, "takes a list"),
    ],
)
def test_wrong_arguments(stored, options, message):
    with pytest.raises(ConfigError, match=message):
        TrajectoryDataModule(train=stored[0], **options).setup()


def test_a_map_that_names_no_camera_goes_with_the_only_one(tmp_path, stored):
    pixels = stored[1]
    path = write_demos(tmp_path / "a.hdf5", obs__front_image=pixels, obs__depth=pixels[..., 0] + 1000.0)
    data = TrajectoryDataModule(train=path, crop=24, dtype="uint8", augment=v2.RandomHorizontalFlip())
    batch = data.batch("train", [0] * 8, augment=True)
    assert torch.equal(batch["obs/depth"], batch["obs/front_image"][:, 0] + 1000.0)
