"""Masks and second images keep their own values, whatever a transform does to the image."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from feedline import ConfigError
from feedline.datamodules import CombinedDataModule, DetectionDataModule, ImageDataModule
from feedline.testing import plain
from support.augmenting import albumentations, painted
from support.objects import scenes, whole, write
from support.pictures import encoded, write_files

TURN = (45, 45)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return painted(tmp_path_factory.mktemp("painted"), sizes=[(40, 40)] * 2)


def augmented(**options):
    return ImageDataModule(**options).batch("train", [0], augment=True)


def pair(root, image, other):
    for folder, values in (("image", image), ("other", other)):
        (root / folder).mkdir()
        Image.fromarray(values).save(root / folder / "0.tif")
    return {"train": root / "image", "columns": {"other": "other/{stem}.tif"}, "num_workers": 0}


def test_the_masks_fill_reaches_no_second_image(blocks):
    library = albumentations()
    turn = library.Rotate(TURN, fill_mask=255, p=1)
    holes = library.CoarseDropout(fill_mask=254, p=1)
    batch = augmented(**blocks, augment=library.Compose([turn, holes, library.PadIfNeeded(50, 50)]))
    usual = augmented(**blocks, augment=library.Compose([library.Rotate(TURN, p=1), library.PadIfNeeded(50, 50)]))
    assert {-100, 254, 255} < set(batch["mask"].unique().tolist())
    assert torch.equal(batch["depth"], usual["depth"]) and torch.equal(batch["clean"], usual["clean"])
    assert batch["depth"][0, 0, 5, 5] == 0 and turn.fill_mask == 255 and not turn._additional_targets


@pytest.mark.parametrize("argument", ["augment", "transform"])
@pytest.mark.parametrize(("fill", "mask_fill"), [(255, 0), ({"tv_tensors.Mask": 255, "others": 0}, -100)])
def test_a_v2_fill_that_is_meant_for_masks(blocks, argument, fill, mask_fill):
    batch = augmented(**blocks, mask_fill=mask_fill, **{argument: v2.RandomRotation(TURN, fill=fill)})
    assert (batch["mask"][0, 0, 0], batch["depth"][0, 0, 0, 0]) == (255, 0)


def test_a_mixtures_transform_pads_with_the_modules_fill(blocks):
    modules = [ImageDataModule(**blocks, mask_fill=77) for _ in range(2)]
    data = CombinedDataModule(modules=modules, transform=v2.RandomRotation(TURN), num_workers=0)
    assert data.batch("train", [0, 3], augment=True)["mask"][:, 0, 0].tolist() == [77, 77]


def test_targets_follow_after_their_types_are_taken_away(blocks):
    batch = augmented(**blocks, transform=v2.Compose([v2.ToPureTensor(), v2.RandomVerticalFlip(1)]))
    assert all(torch.equal(batch[key], augmented(**blocks)[key].flip(-2)) for key in ("image", "mask", "depth"))


def test_a_clean_target_is_warped_exactly_as_its_image(blocks):
    batch = augmented(**blocks, augment=v2.RandomRotation((30, 30), v2.InterpolationMode.BILINEAR))
    assert torch.equal(batch["image"], batch["clean"])


def test_a_crop_that_seeks_an_object_takes_no_padding_for_one(tmp_path):
    library, mask = albumentations(), np.pad(np.ones((1, 1), np.uint8), 4)
    write_files(tmp_path, {f"{folder}/{n}.png": encoded(mask) for folder in ("images", "masks") for n in range(8)})
    seek = library.Compose([library.PadIfNeeded(40, 40), library.CropNonEmptyMaskIfExists(4, 4)])
    data = ImageDataModule(train=tmp_path / "images", masks=tmp_path / "masks", augment=seek)
    assert (data.batch("train", range(8), augment=True)["mask"] == 1).sum() == 8


def test_a_deep_target_gets_the_images_colour_change(tmp_path):
    library, levels = albumentations(), np.arange(64, dtype=np.uint16).reshape(8, 8) * 500
    brighter = library.RandomBrightnessContrast((0.1, 0.1), (0, 0), p=1)
    both = library.Compose([brighter], additional_targets={"other": "image"})
    batch = augmented(**pair(tmp_path, levels, levels), augment=both)
    np.testing.assert_allclose(batch["other"][0, 0], levels + 6553.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "blend", "is_kept"),
    [((8, 8, 3), None, True), ((8, 8), None, False), ((8, 8), {"other": False}, True)],
)
def test_ids_are_not_blended(tmp_path, shape, blend, is_kept):
    ids = np.eye(8, dtype=np.uint8) * 9
    options = pair(tmp_path, np.zeros(shape, np.uint8), ids)
    other = augmented(**options, blend=blend, resize=13, dtype="uint8", augment=albumentations().Rotate(p=1))["other"]
    assert other.dtype == torch.uint8 and (other.unique().tolist() == [0, 9]) == is_kept


def test_noise_and_morphology_work_beside_targets(blocks):
    try:
        v2.GaussianNoise()(torch.zeros(3, 1, 1, dtype=torch.uint8))
    except ValueError:
        pytest.skip("this torchvision adds no noise to bytes")
    usual, noisy = augmented(**blocks), augmented(**blocks, augment=[v2.GaussianNoise(), lambda image: image.copy()])
    assert torch.equal(noisy["clean"], usual["clean"]) and not torch.equal(noisy["image"], usual["image"])
    alone = augmented(train=blocks["train"], dtype="uint8", augment=v2.Compose([v2.GaussianNoise()]))
    assert torch.equal(alone["image"], noisy["image"])
    dilate = albumentations().Morphological(p=1)
    expected = dilate(image=usual["mask"][0].byte().numpy())["image"]
    assert np.array_equal(augmented(**blocks, augment=dilate)["mask"][0], expected)


def flip(pixels, **_):
    return pixels[::-1].copy()


class Flip(v2.Transform):
    def __init__(self, *, masks):
        super().__init__()
        self.masks = masks

    def transform(self, given, parameters):
        return v2.functional.vertical_flip(given) if self.masks or not isinstance(given, tv_tensors.Mask) else given


def among_others(**functions):
    library = albumentations()
    return library.Compose([library.Lambda(**functions), library.HorizontalFlip(p=1)])


@pytest.mark.parametrize(
    ("argument", "make"),
    [
        ("augment", lambda masks: among_others(image=flip, mask=flip if masks else None)),
        ("augment", lambda masks: Flip(masks=masks)),
        ("transform", lambda masks: Flip(masks=masks)),
    ],
)
def test_a_class_of_the_users_must_move_the_targets_too(blocks, argument, make):
    batch = augmented(**blocks, **{argument: make(True)})
    assert torch.equal(batch["image"][:, 0], batch["mask"] * 20 + 20)
    with pytest.raises(ConfigError, match="moves pixels .* changes only that"):
        augmented(**blocks, **{argument: make(False)})


@pytest.mark.slow
def test_and_the_boxes(tmp_path):
    options = {"train": write("COCO", scenes(3), tmp_path), "targets": ("boxes", "masks", "keypoints")}
    own, usual = (
        whole(DetectionDataModule(**options, augment=each), augment=True)
        for each in (Flip(masks=True), v2.RandomVerticalFlip(1))
    )
    assert plain(own) == plain(usual)
    with pytest.raises(ConfigError, match=r"Lambda .* moves pixels"):
        whole(DetectionDataModule(**options, augment=albumentations().Lambda(image=flip)), augment=True)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [lambda image: np.roll(image, 2, 1), transforms.RandomAffine(0, (0.004, 0.004))])
def test_a_small_shift_is_refused(blocks, shift):
    with pytest.raises(ConfigError, match="moves pixels"):
        augmented(**blocks, resize=240, augment=shift)


@pytest.mark.slow
def test_blurring_and_erasing_are_no_shift(blocks):
    steps = [transforms.GaussianBlur(9, (0.1, 4)), transforms.PILToTensor(), transforms.RandomErasing(1)]
    batch = augmented(**blocks, resize=240, augment=lambda image: transforms.Compose(steps)(image))
    assert torch.equal(batch["mask"], augmented(**blocks, resize=240)["mask"])


@pytest.mark.parametrize(("least", "most"), [(-30, -5), (-1, 1), (0, 3000)])
def test_floats_are_never_clamped(tmp_path, least, most):
    values = np.linspace(least, most, 64, dtype=np.float32).reshape(8, 8)
    values[3, 3] = np.nan
    options = {"train": pair(tmp_path, values, values)["train"]}
    rarely = albumentations().RandomBrightnessContrast(p=0.001)
    for change in ({"augment": v2.ColorJitter(0.2)}, {"augment": rarely}, {"transform": v2.ColorJitter(0.2)}):
        with pytest.raises(ConfigError, match="would ruin"):
            augmented(**options, **change)
    scaled = [lambda image: (image - least) / (most - least), v2.ColorJitter((0.5, 0.5)), lambda image: image * 2]
    expected = (np.nan_to_num(values, nan=np.nanmean(values)) - least) / (most - least)
    np.testing.assert_allclose(augmented(**options, augment=scaled)["image"][0, 0], expected, atol=1e-6)
    assert augmented(**options, augment=v2.RandomVerticalFlip(1))["image"][0, 0, -1, 0] == least
