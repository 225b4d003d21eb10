"""Targets that are painted into their images are still where the images show them."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import max_pool2d
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline import ConfigError, WholeSample
from feedline.datamodules import DatasetDataModule, ImageDataModule
from support.augmenting import albumentations, painted

GEOMETRIES = [
    {"crop": 40},
    {"crop": 40, "pad": 12},
    {"resize": (40, 56)},
    {"resize": 56, "keep_aspect": True, "crop": 40},
    {"resize": 40, "keep_aspect": "pad"},
    {"crop": 40, "random_resized_crop": True},
    {"crop_schedule": {0: 40}, "random_resized_crop": True},
]
BILINEAR = v2.InterpolationMode.BILINEAR
MOVES = {
    "v2's affine": lambda: v2.RandomAffine(40, (0.2, 0.2), (0.8, 1.3), 10, BILINEAR),
    "nothing": lambda: None,
    "v2's choices": lambda: v2.RandomChoice([v2.RandomVerticalFlip(1), v2.RandomRotation(60), v2.RandomPerspective()]),
    "albumentations' affine": lambda: albumentations().Affine((0.8, 1.3), (-0.2, 0.2), rotate=(-40, 40), p=1),
    "both": lambda: [albumentations().Compose([albumentations().Rotate(p=1)], strict=True), v2.RandomVerticalFlip()],
    "a whole sample": lambda: WholeSample(v2.RandomVerticalFlip()),
}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return painted(tmp_path_factory.mktemp("painted"))


def assert_aligned(batch):
    """Away from the edges between blocks, where resampling blends the image. Padding is black."""
    image, clean, depth = (batch[key].flatten(0, -4).float() for key in ("image", "clean", "depth"))
    mask = batch["mask"].flatten(0, -3)[:, None].float()
    is_inner = max_pool2d(image, 5, 1, 2).eq(-max_pool2d(-image, 5, 1, 2)).all(1, keepdim=True)
    is_inner &= (image[:, 1:2] == 200) | (image[:, 1:2] == 0)
    is_inner[..., [0, -1], :] = is_inner[..., [0, -1]] = False
    shown = (image[:, :1] / 20).round() - 1
    assert is_inner.float().mean() > 0.1 and set(mask.unique().tolist()) <= {-100, *range(9)}
    assert torch.equal(mask[is_inner], shown.where(shown >= 0, -100)[is_inner])
    assert torch.equal(depth[is_inner], shown[is_inner] * 1000 + 1000) and not (depth % 1000).any()
    assert (image - clean).abs().masked_fill(~is_inner, 0).max() <= 1 and (image - clean).abs().mean() < 3


@pytest.mark.parametrize("move", MOVES)
@settings(max_examples=14, phases=[Phase.generate])
@given(
    geometry=st.sampled_from(GEOMETRIES),
    mirror=st.booleans(),
    views=st.integers(1, 2),
    interpolation=st.sampled_from(["bilinear", "bicubic", "nearest"]),
    seed=st.integers(0, 999),
)
@pytest.mark.sampled(6)
def test_after_each_geometry_and_augmentation(blocks, move, geometry, **options):
    data = ImageDataModule(**blocks, **geometry, **options, augment=MOVES[move]())
    assert_aligned(data.batch("train", range(4), augment=True))
    assert_aligned(data.batch("train", range(4)))


@pytest.mark.parametrize("argument", ["transform", "eval_transform", "eval_augment"])
def test_under_the_other_arguments(blocks, argument):
    data = ImageDataModule(**blocks, crop=40, views=2, **{argument: MOVES["v2's affine"]()})
    batch = data.batch("train", range(4), augment=argument == "transform")
    assert_aligned(batch)
    assert (batch["mask"] == -100).any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: v2.CenterCrop(80),
        lambda: v2.Compose([v2.RandomResize(30, 90), v2.RandomCrop(80, pad_if_needed=True)]),
        lambda: [albumentations().LongestMaxSize(70), albumentations().PadIfNeeded(80, 80)],
    ],
)
@pytest.mark.sampled(2)
def test_whole_images_may_change_their_size(blocks, make):
    batch = ImageDataModule(**blocks, augment=make(), mirror=True, pad=3).batch("train", range(4), augment=True)
    assert batch["image"].shape == (4, 3, 80, 80) and (batch["mask"] == -100).any()
    assert_aligned(batch)


@pytest.mark.parametrize(
    ("make", "padding"),
    [
        (lambda: v2.RandomRotation((45, 45), fill=(9, 8, 7)), -100),
        (lambda: v2.RandomRotation((45, 45), fill={tv_tensors.Image: 9, tv_tensors.Mask: 255}), 255),
        (lambda: albumentations().Rotate((45, 45), fill=9, fill_mask=255, p=1), 255),
        (lambda: albumentations().Rotate((45, 45), fill=9, p=1), -100),
        (lambda: albumentations().Affine(scale=(0.5, 0.5), fill=9, p=1), -100),
        (lambda: albumentations().SafeRotate((45, 45), fill=9, p=1), -100),
        (lambda: albumentations().CropAndPad(px=30, fill=9), -100),
    ],
)
def test_a_fill_reaches_a_mask_only_if_it_is_meant_for_masks(blocks, make, padding):
    batch = ImageDataModule(**blocks, crop=40, augment=make()).batch("train", [0], augment=True)
    assert (batch["image"][0, 0, 0, 0], batch["mask"][0, 0, 0]) == (9, padding)


@pytest.mark.parametrize(
    "make",
    [
        lambda: albumentations().Pad(30),
        lambda: albumentations().PadIfNeeded(100, 100),
        lambda: albumentations().RandomCrop(100, 100, pad_if_needed=True),
    ],
)
def test_what_albumentations_pads_by_default_is_ignored(blocks, make):
    batch = ImageDataModule(**blocks, augment=make()).batch("train", [0], augment=True)
    assert batch["mask"][0, 0, 0] == -100


@pytest.mark.parametrize(
    "make",
    [
        lambda: v2.Compose([v2.ColorJitter(0.9), v2.ToImage(), v2.RandomErasing(1)]),
        lambda: [albumentations().InvertImg(p=1), albumentations().CoarseDropout(p=1)],
    ],
)
def test_colours_and_dropouts_leave_the_targets_alone(blocks, make):
    changed, usual = (
        ImageDataModule(**blocks, crop=40, augment=each).batch("train", range(4), augment=True)
        for each in (make(), None)
    )
    assert [torch.equal(changed[key], usual[key]) for key in ("image", "mask", "clean", "depth")] == [0, 1, 1, 1]


def test_views_are_transformed_apart_and_frames_together(blocks):
    jitter = v2.ColorJitter(0.9)
    views = ImageDataModule(**blocks, resize=40, views=2, transform=jitter).batch("train", [0], augment=True)["image"]
    clips = DatasetDataModule(
        train=[{"image": torch.rand(3, 8, 8).expand(2, 3, 8, 8)}], transform=jitter, num_workers=0
    )
    frames = clips.batch("train", [0], augment=True)["image"]
    assert not torch.equal(*views[0]) and torch.equal(*frames[0])


@pytest.mark.parametrize(
    ("sample", "transform", "message"),
    [
        ((torch.rand(3, 9, 9), torch.rand(2, 4)), v2.RandomHorizontalFlip(), r"leave batch\[1\] behind"),
        ({"image": torch.rand(3, 9, 9), "target": torch.rand(2, 4)}, v2.Resize(5), "leave batch.'target'. behind"),
        ({"image": torch.rand(3, 9, 9), "mask": torch.rand(9, 9)}, v2.Lambda(torch.fliplr), "Lambda .* moves pixels"),
        ({"image": torch.rand(3, 9, 9), "mask": torch.rand(9, 9)}, v2.RandAugment(), "masks would stay behind"),
    ],
)
def test_a_transform_that_would_leave_a_target_behind_is_refused(sample, transform, message):
    with pytest.raises(ConfigError, match=message):
        DatasetDataModule(train=[sample], transform=transform, num_workers=0).batch("train", [0], augment=True)
