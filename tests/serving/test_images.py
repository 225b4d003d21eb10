"""The images' processor, against evaluation, torchvision and Pillow."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode, v2

import feedline
from feedline import ConfigError, DataError
from feedline.datamodules import ImageDataModule
from support.serving import assert_same_bits, check_processor, checkpoint_of


def noise(seed, *shape, top=256, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def photographs(sizes=((37, 52), (45, 31), (40, 40), (33, 58)), suffix="png"):
    paths = [Path("set", ["ant", "bee"][number // 2], f"{number}.{suffix}") for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(number, *size, 3)).save(path)
    return paths


def module(**options):
    return ImageDataModule(train="set", batch_size=2, num_workers=0, **options)


def add_noise(batch):
    return batch | {"image": batch["image"] + torch.rand(batch["image"].shape)}


RECIPES = {
    "classic": {"resize": 32, "keep_aspect": True, "crop": 27, "mean": "imagenet", "std": "imagenet"},
    "computed": {"resize": (24, 30), "mean": "compute", "std": "compute", "interpolation": "bicubic"},
    "usual resize": {"crop": 21, "random_resized_crop": True, "scale": 1 / 255, "dtype": "bfloat16"},
    "grey bytes": {"crop": 20, "pad": 2, "channels": 1, "dtype": "uint8"},
    "nearest": {"resize": 26, "crop": 20, "center": "floor", "interpolation": "nearest", "mean": 100},
    "letterbox": {"resize": 32, "keep_aspect": "pad", "mean": "imagenet", "std": "imagenet", "pad_value": 1},
    "BGR": {"crop": 24, "output_order": "bgr", "mean": (1, 20, 30), "channels_last": True, "center": "ceil"},
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_file_gives_evaluations_batch_where_the_data_is_gone(recipe):
    paths = photographs(suffix="jpg")
    processor = check_processor(module(**RECIPES[recipe]), dict(enumerate(paths)), keys=["image"], gone=["set"])
    assert processor.restore("label", torch.tensor([[0.1, 2.0], [3.0, 1.0]])) == ["bee", "ant"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_stated_torchvision_pipeline_gives_the_same_pixels(recipe):
    paths = photographs()
    processor = module(**RECIPES[recipe]).processor()
    stated = json.loads(json.dumps(processor.to_dict(), allow_nan=False))
    assert stated == processor.to_dict() and stated["classes"] == ["ant", "bee"]
    if recipe in ("letterbox", "BGR"):
        assert stated["torchvision"] is None
        return
    converters = {"interpolation": InterpolationMode, "dtype": lambda name: getattr(torch, name)}
    transforms = []
    for step in stated["torchvision"]:
        arguments = {name: converters.get(name, lambda same: same)(each) for name, each in step["arguments"].items()}
        transforms.append(getattr(v2, step["name"])(**arguments))
    for path in paths:
        torch.testing.assert_close(processor(path)["image"][0], v2.Compose(transforms)(Image.open(path)))


@pytest.mark.parametrize("recipe", ["classic", "BGR", "grey bytes"])
def test_every_form_of_an_image_gives_the_batch_of_its_file(recipe):
    path = photographs()[0]
    processor = module(**RECIPES[recipe]).processor()
    pixels = np.array(Image.open(path))
    expected = processor(path)
    assert expected["name"] == ["0.png"]
    backwards = pixels[..., ::-1].copy()[..., ::-1]
    forms = [str(path), path.read_bytes(), Image.open(path), Image.open(path).convert("RGBA"), pixels, backwards]
    for form in (*forms, torch.from_numpy(pixels).permute(2, 0, 1), {"image": pixels}):
        assert_same_bits(processor(form)["image"], expected["image"])


@pytest.mark.parametrize("exif", [True, False])
def test_a_pillow_image_is_turned_as_its_file_is(exif):
    photographs()
    notes = Image.Exif()
    notes[274] = 6
    Image.fromarray(noise(9, 30, 50, 3)).save("turned.jpg", exif=notes)
    processor = module(resize=16, exif=exif).processor()
    image = Image.open("turned.jpg")
    pixels = np.array(ImageOps.exif_transpose(image) if exif else image)
    for form in ("turned.jpg", image, image.convert("RGB")):
        assert_same_bits(processor(form)["image"], processor(pixels)["image"])


def test_own_code_is_asked_for_again_and_draws_by_the_index():
    paths = photographs()
    own = {"eval_augment": v2.RandomRotation(30), "eval_transform": add_noise}
    data = module(crop=24, split_seed=5, **own)
    processor = check_processor(data, dict(enumerate(paths)), keys=["image"], gone=["set"], **own)
    assert not torch.equal(processor(paths[1])["image"], processor(paths[1], index=1)["image"])
    assert processor.to_dict()["torchvision"] is None
    assert [step["step"] for step in processor.to_dict()["steps"] if "code" in step] == list(own)
    with pytest.raises(ConfigError, match="made with eval_augment, which it cannot hold"):
        feedline.load_processor("run.ckpt", eval_transform=add_noise)
    bare = feedline.load_processor("run.ckpt", eval_transform=None, eval_augment=None)
    assert_same_bits(bare(paths[0])["image"], module(crop=24).batch("train", [0])["image"])


def test_own_code_never_writes_to_the_callers_pixels():
    def blackened(sample):
        sample["image"].zero_()
        return sample

    photographs([(8, 8)] * 4)
    pixels = noise(0, 8, 8, 3)
    assert not module(eval_augment=feedline.WholeSample(blackened)).processor()(pixels)["image"].any()
    assert np.array_equal(pixels, noise(0, 8, 8, 3))


def test_a_mean_file_is_in_the_checkpoint():
    paths = photographs([(12, 12)] * 4)
    np.save("mean.npy", noise(7, 3, 12, 12) / 2)
    data = module(mean="mean.npy", std=(2, 3, 4), crop=9, output_order="bgr")
    processor = check_processor(data, {0: paths[0]}, keys=["image"], gone=["set", "mean.npy"])
    centre = torch.from_numpy(noise(0, 12, 12, 3)[2:11, 2:11]).permute(2, 0, 1)
    torch.testing.assert_close(processor.restore("image", processor(paths[0])["image"])[0], centre.float())


def with_masks():
    paths = photographs()
    samples = {}
    for number, path in enumerate(paths):
        width, height = Image.open(path).size
        samples[number] = {"image": path}
        for key, values in (("mask", noise(number, height, width, top=2) * 255), ("depth", noise(3, height, width))):
            file = samples[number][key] = Path(key, path.relative_to("set"))
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(file)
    return samples


def test_masks_and_second_images_move_as_in_evaluation():
    samples = with_masks()
    samples[1] = {key: np.array(Image.open(path)) for key, path in samples[1].items()}
    samples[2] = {key: Image.open(path).copy() for key, path in samples[2].items()}
    flip = v2.RandomHorizontalFlip(1)
    options = {"masks": "mask", "palette": [0, 255], "columns": {"depth": "depth/{stem}.png"}, "eval_transform": flip}
    data = module(resize=32, keep_aspect="pad", **options)
    keys = {"keys": ["image", "mask", "depth"], "ignored": ["stored_size"]}  # which only the predict split has
    check_processor(data, samples, gone=["set", "mask", "depth"], eval_transform=flip, **keys)


@pytest.mark.parametrize("geometry", [{"resize": 128, "keep_aspect": "pad"}, {"resize": (130, 150)}, {"crop": 20}])
def test_a_restored_mask_is_the_stored_one(geometry):
    samples = with_masks()
    processor = module(masks="mask", **geometry).processor()
    for sample in samples.values():
        batch = processor({"image": sample["image"], "mask": sample["mask"]})
        expected = torch.from_numpy(np.array(Image.open(sample["mask"]))).long()
        if "crop" in geometry:
            seen = v2.functional.center_crop(torch.arange(expected.numel()).view(1, *expected.shape), 20)
            expected[~torch.isin(torch.arange(expected.numel()), seen).view(expected.shape)] = -100
        assert torch.equal(processor.restore("mask", batch["mask"], batch)[0], expected)
        scores = torch.nn.functional.one_hot(batch["mask"].clamp(0), 256).permute(0, 3, 1, 2).half()
        assert torch.equal(processor.restore("mask", scores, batch)[0], expected)


def test_a_set_to_predict_tells_its_stored_sizes_where_a_checkpoint_has_masks():
    samples = with_masks()
    checkpoint = checkpoint_of(module(masks="mask", resize=32))
    data = ImageDataModule(predict="set")
    data.follow_checkpoint(torch.load(checkpoint))
    batch = data.batch("predict", [0, 1])
    restored = data.processor().restore("mask", torch.zeros(2, 3, 8, 8), batch)
    assert [mask.shape[::-1] for mask in restored] == [Image.open(samples[row]["image"]).size for row in (0, 1)]


def test_grey_training_converts_a_colour_image():
    for path in photographs():
        Image.open(path).convert("L").save(path)
    processor = feedline.load_processor(checkpoint_of(module(resize=8)))
    colour = Image.fromarray(noise(0, 20, 20, 3))
    assert_same_bits(processor(colour)["image"], processor(colour.convert("L"))["image"])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("absent.png", "absent.png does not exist"),
        ("set", "is a folder"),
        (b"no image", "Cannot use the given image"),
        (3, "An image is a path"),
        ({"picture": 3}, "lacks 'image'. Expected 'image', and it has 'picture'"),
        (noise(0, 3, 8, 8), r"is \[3, 8, 8\]. Expected \[H, W, 3\] for an array"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), r"Expected \[3, H, W\] for a tensor"),
        (noise(0, 0, 8, 3), r"is \[0, 8, 3\]"),
        (noise(0, 8, 8, 3) / 255, "floats.* Expected uint8 or uint16"),
        (noise(0, 9, 8, 3), "9x8 pixels in the given image. Expected 8x8"),
        ({"image": noise(0, 8, 8, 3), "label": "cat"}, "'cat' is not among the 2 named classes"),
    ],
)
def test_bad_input_is_told_what_was_expected(sample, message):
    photographs([(8, 8)] * 4)
    with pytest.raises(DataError, match=message):
        module().processor()(sample)
