"""`augment`, `erase`, `views`, masks, `crop_schedule` and statistics."""

import random
import re
import warnings
from itertools import chain

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.transforms import v2

from feedline import ConfigError, DataError
from feedline.datamodules import ImageDataModule, LMDBDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from feedline.util import generators
from support.lmdbs import random_images, write_datums
from support.pictures import class_files, encoded, picture, write_files


@pytest.fixture
def make(tmp_path):
    defaults = {"train": write_files(tmp_path / "set", class_files()), "crop": 16, "batch_size": 4, "mirror": True}
    return lambda **options: ImageDataModule(**defaults | options)


def epochs(data, count=2):
    return list(chain(*[data.train_dataloader()] * count))


def timms():
    from timm.data import rand_augment_transform

    return rand_augment_transform("rand-m9-mstd0.5", {})


@pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:This DataLoader will create",
    "ignore:You defined a `validation_step`",
    "ignore:Be aware",
)
@pytest.mark.parametrize("augment", [v2.RandAugment, timms])
def test_the_whole_recipe_repeats_on_any_worker_count_and_resumes(make, augment):
    options = {"augment": augment(), "erase": 0.5, "views": 2, "random_resized_crop": True, "interpolation": "bicubic"}
    options |= {"crop_schedule": {0: 8, 5: 16}, "mean": "imagenet", "std": "imagenet"}
    before = generators.snapshot()
    first, second = (epochs(make(**options, num_workers=workers)) for workers in (0, 2))
    assert plain(first) == plain(second) != plain(epochs(make(**options | {"augment": None})))
    assert generators.used_since(before) == []
    quiet_trainer(max_steps=7, limit_val_batches=0, callbacks=[every_step("run")]).fit(
        unbroken := Probe(), make(**options)
    )
    quiet_trainer(max_steps=7, limit_val_batches=0).fit(resumed := Probe(), make(**options), ckpt_path="run/3.ckpt")
    assert resumed.trained == unbroken.trained[3:]


@pytest.mark.parametrize("stored", ["rgb", "bgr"])
@pytest.mark.parametrize("output", ["rgb", "bgr"])
@pytest.mark.parametrize("returned", [lambda image: image, np.asarray, v2.PILToTensor()])
def test_augment_gets_the_true_colours_of_the_crop_and_normalising_follows(tmp_path, stored, output, returned):
    def without_red(image):
        return returned(Image.merge("RGB", [Image.new("L", image.size), *image.split()[1:]]))

    options = {
        "train": write_datums(tmp_path / "lmdb", random_images(6)),
        "stored_order": stored,
        "output_order": output,
    }
    options |= {"pad": 2, "mirror": True, "mean": [10, 20, 30], "std": 2}
    ((changed,), (usual,)) = (epochs(LMDBDataModule(**options, augment=each), 1) for each in (without_red, None))
    usual["image"][:, 0 if output == "rgb" else 2] = -5 if output == "rgb" else -15
    assert torch.equal(changed["image"], usual["image"])


def test_evaluation_is_left_alone(make):
    options = {"augment": ImageOps.invert, "erase": 1, "views": 3, "crop_schedule": {0: 8}}
    assert plain(list(make(**options, val_fraction=0.4).val_dataloader())) == plain(
        list(make(val_fraction=0.4).val_dataloader())
    )


def test_an_augment_that_makes_a_generator_with_no_seed_is_warned_of(make):
    with pytest.warns(UserWarning, match="augment gave two results"):
        make(augment=lambda image: image.rotate(random.Random().random() * 90)).setup()


def test_erasing_makes_one_box_in_that_share_of_the_images(make):
    options = {"mean": -1, "resize": 40, "crop": 40}
    erased, usual = (
        torch.cat([each["image"] for each in epochs(make(**options, erase=share), 30)]) for share in (0.25, 0)
    )
    boxes = erased[:, 0] == 0
    assert torch.equal(erased, usual * ~boxes[:, None]) and boxes.any(1).any(1).float().mean() == pytest.approx(
        0.25, abs=0.06
    )
    areas = boxes.sum((1, 2))
    assert torch.equal(areas, boxes.any(1).sum(1) * boxes.any(2).sum(1))
    assert 0.015 < areas[areas > 0].min() / 1600 < 0.05 and 0.28 < areas.max() / 1600 < 0.35


@pytest.mark.parametrize("options", [{"random_resized_crop": True}, {"pad": 2}, {"channels_last": True}])
def test_views_are_separate_crops_of_one_decode(make, options, monkeypatch):
    (data := make(views=3, num_workers=0, **options)).setup()
    collection, reads = data.dataset("train").dataset.records.main, []
    monkeypatch.setattr(collection, "read", lambda index, read=collection.read: reads.append(index) or read(index))
    images = torch.cat([each["image"] for each in epochs(data, 1)])
    assert images.shape == (15, 3, 3, 16, 16) and sorted(reads) == list(range(15))
    assert torch.equal(images[:, 0], torch.cat([each["image"] for each in epochs(make(**options), 1)]))
    assert (images[:, 1] != images[:, 2]).flatten(1).any(1).sum() > 12
    assert data.preview(epochs(data, 1)[0])["image"].caption.startswith(
        ("cat, cat, cat", "dog, dog, dog", "owl, owl, owl")
    )


@pytest.mark.parametrize(
    ("options", "sizes"), [({}, [8] * 3 + [12] * 3 + [16] * 2), ({"drop_last": True}, [8] * 3 + [12] * 3)]
)
def test_the_crop_follows_its_schedule(make, options, sizes):
    data = make(crop=None, crop_schedule={6: 16, 0: 8, 3: 12}, random_resized_crop=True, **options)
    assert [each["image"].shape[-1] for each in epochs(data)] == sizes and data.batch("train", [0])["image"].shape[
        -1
    ] == 16
    (other := make(crop=None, crop_schedule={0: 16}, batch_size=2)).load_state_dict(data.state_dict())
    with pytest.raises(ConfigError, match="the samples in a step was 4 and is now 2"):
        epochs(other)


def with_masks(root, mask_of=lambda values: values):
    """Each image shows its mask, plus one."""
    masks = {f"town/{n}": np.random.default_rng(n).integers(0, 200, (30 + n, 41), np.uint8) for n in range(6)}
    write_files(
        root / "images", {f"{name}.bmp": encoded(np.dstack([each + 1] * 3), "BMP") for name, each in masks.items()}
    )
    write_files(root / "masks", {f"{name}.png": encoded(mask_of(each)) for name, each in masks.items()})
    return {"train": root / "images", "masks": root / "masks", "crop": 20, "mirror": True, "dtype": "uint8"}


@pytest.mark.parametrize(
    "options", [{}, {"pad": 9}, {"random_resized_crop": True, "views": 2}, {"resize": 25, "keep_aspect": True}]
)
def test_a_mask_moves_with_its_image_and_is_never_blended(tmp_path, options):
    data = ImageDataModule(**with_masks(tmp_path), **options, interpolation="nearest")
    smooth = ImageDataModule(**with_masks(tmp_path), **options, interpolation="bicubic")
    for batch, other in zip(
        [*epochs(data), data.batch("train", range(6))], [*epochs(smooth), smooth.batch("train", range(6))], strict=True
    ):
        assert list(batch) == ["index", "image", "mask", "name"] and batch["mask"].dtype == torch.int64
        shown = batch["image"].select(-3, 0).long() - 1
        assert torch.equal(batch["mask"], shown.where(shown >= 0, -100)) and torch.equal(batch["mask"], other["mask"])
    assert set(data.preview(batch)) == {"image", "mask"}


def as_palette(values):
    (image := Image.fromarray(values)).putpalette(np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.parametrize(
    ("mask_of", "factor"),
    [
        (as_palette, 1),
        (lambda values: values.astype(np.uint16) * 300, 300),
        (lambda values: np.dstack([values] * 3), 1),
    ],
)
def test_kinds_of_masks(tmp_path, mask_of, factor):
    batch = ImageDataModule(**with_masks(tmp_path, mask_of)).batch("train", range(6))
    assert torch.equal(batch["mask"], (batch["image"][:, 0].long() - 1) * factor)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encoded(np.zeros((9, 8), np.uint8)), "is 32x41 pixels, and its mask 9x8"),
        (encoded(picture(0, (32, 41))), "a mask of mode RGB"),
        (None, "has 0 masks named town/2"),
    ],
    ids=["size", "colours", "missing"],
)
def test_a_bad_mask_is_named_or_skipped(tmp_path, content, message):
    options, file = with_masks(tmp_path), tmp_path / "masks/town/2.png"
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(DataError, match=f"town/2.bmp .*{message}"):
        epochs(ImageDataModule(**options))
    with pytest.warns(UserWarning, match=message):
        assert len(ImageDataModule(**options, on_error="skip").dataset("train")) == 5


def shifted(image):
    return np.roll(image, random.randint(-3, 3), axis=1)


def erased(image):
    return v2.functional.to_pil_image(v2.RandomErasing(1, value="random")(v2.functional.to_image(image).float() / 255))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("augment", "moves"),
    [
        (v2.Compose([v2.RandomRotation(30), v2.ToImage(), v2.Lambda(torch.fliplr)]), True),
        (v2.Compose([v2.ColorJitter(0.8, 0.8, 0.8, 0.2), v2.RandomGrayscale(), v2.GaussianBlur(5)]), False),
        (v2.RandAugment(), True),
        (v2.TrivialAugmentWide(), True),
        (transforms.RandomRotation(15), True),
        (v2.Compose([v2.RandomRotation(30), v2.Lambda(ImageOps.invert)]), False),
        (ImageOps.flip, True),
        (shifted, True),
        (
            v2.RandomChoice([v2.RandomEqualize(), v2.RandomSolarize(128), v2.RandomPosterize(2), v2.JPEG((5, 90))]),
            False,
        ),
        (v2.Compose([v2.RandomAutocontrast(), v2.RandomAdjustSharpness(2), v2.RandomChannelPermutation()]), False),
        (v2.Compose([v2.GaussianBlur(5), erased]), False),
    ],
)
def test_beside_masks_what_gets_the_image_alone_may_change_only_colours(tmp_path, augment, moves):
    data = ImageDataModule(**with_masks(tmp_path) | {"crop": 24}, augment=augment)
    with (
        pytest.raises(ConfigError, match="masks would stay behind")
        if moves
        else warnings.catch_warnings(action="error", category=UserWarning)
    ):
        data.setup()


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_imagenet_statistics_are_torchvisions(make, order):
    found = make(mean="imagenet", std="ImageNet", output_order=order).batch("train", [0])["image"]
    expected = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(make().batch("train", [0])["image"] / 255)
    torch.testing.assert_close(found, expected.flip(1) if order == "bgr" else expected)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"mean": 0.5, "std": 0.2}, "mean=[127.5, 127.5, 127.5] and std=[51.0, 51.0, 51.0]."),
        ({"mean": 0.5, "std": 0.2, "scale": 1 / 255}, "mean=[127.5, 127.5, 127.5]."),
        ({"mean": 128, "std": 0.2}, "std=[51.0, 51.0, 51.0]."),
        ({"mean": "imagenet", "std": "imagenet", "scale": 1 / 255}, "scale=1."),
        *(
            (each, None)
            for each in ({"mean": 128, "std": 0.2, "scale": 1 / 255}, {"scale": 1 / 255}, {"std": 255}, {"mean": 104})
        ),
    ],
)
def test_statistics_on_the_wrong_scale_get_the_right_numbers(make, options, fix):
    refused = pytest.raises(ConfigError, match=re.escape(f"Set {fix and fix.removesuffix('.')}, or"))
    with refused if fix else warnings.catch_warnings(action="error"):
        make(**options).setup()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": v2.RandAugment}, "takes a transform"),
        ({"augment": v2.Resize(5)}, "of the size that it is given"),
        ({"augment": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32)])}, "returned float32"),
        ({"erase": 2}, "a probability"),
        ({"views": 0}, "at least 1"),
        ({"crop_schedule": {5: 8}}, "from step 0 on"),
        ({"crop_schedule": {0: 40}, "resize": 20}, "larger than resize"),
        ({"interpolation": "lanczos"}, "one of 'bilinear'"),
        ({"columns": {"name": "a"}}, "which batches have already"),
        ({"splits": {"validation": "test"}}, "from any of train"),
    ],
)
def test_mistakes(make, options, message):
    with pytest.raises(ConfigError, match=message):
        make(**options).setup()
