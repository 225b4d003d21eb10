import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop, functional

from feedline import ConfigError, DataError
from feedline.datamodules import CIFAR10DataModule, LMDBDataModule
from feedline.testing.probe import quiet_trainer
from support.lmdbs import image_file, random_images, write_datums
from support.training import Recorder


def legal_crops(image, size, pad=0, pad_value=0, mirror=False):
    """{pixels: (top, left, mirrored)} by plain slicing."""
    padded = np.pad(image, ((0, 0), (pad, pad), (pad, pad)), constant_values=pad_value)
    tops, lefts = (range(side - crop + 1) for side, crop in zip(padded.shape[1:], size, strict=True))
    return {
        padded[:, top : top + size[0], left : left + size[1]][..., :: -1 if flip else 1].tobytes(): (top, left, flip)
        for top, left, flip in product(tops, lefts, {False, mirror})
    }


def test_every_crop_is_legal_and_all_occur_equally(tmp_path):
    images = random_images(20, (3, 32, 32))
    mean, std = np.float32([125.3, 123.0, 113.9]).reshape(3, 1, 1), np.array([63.0, 62.1, 66.7]).reshape(3, 1, 1)
    legal = [legal_crops((image - mean) * np.float32(1 / std), (32, 32), 4, mirror=True) for image in images]
    write_datums(tmp_path / "cifar10_train_lmdb", images)
    found = Counter(
        legal[index][image.numpy().tobytes()]
        for batch in CIFAR10DataModule(root=tmp_path, steps_per_epoch=810).train_dataloader()
        for index, image in zip(batch["index"], batch["image"], strict=True)
    )
    assert len(found) == 162
    assert sum((count - 100) ** 2 / 100 for count in found.values()) < 222  # chi-square's 99.9% point


# Each case compiles a kernel, so the widths are listed and everything else is drawn.
@pytest.mark.parametrize(
    ("storage", "width", "per_pixel", "output"),
    [
        ("raw", 32, False, {}),
        ("raw", 5, True, {}),
        ("raw", 48, True, {}),
        ("raw", 37, False, {"dtype": "uint8"}),
        ("raw", 32, False, {"channels_last": True}),
        ("float", 35, True, {}),
        ("png", 32, False, {}),
        ("png", 41, True, {"channels_last": True}),
        ("png", 1, False, {"dtype": "uint8", "channels_last": True}),
    ],
    ids=str,
)
@given(data=st.data())
@pytest.mark.sampled(3)
def test_the_kernel_equals_numpy_bit_for_bit(storage, width, per_pixel, output, data):
    channels = 3 if storage == "png" or output.get("channels_last") else data.draw(st.sampled_from([1, 2, 3, 4, 7]))
    height, pad = data.draw(st.integers(1, 6)), data.draw(st.integers(0, 7))
    sizes = st.tuples(*(st.integers(max(side - 2 * pad, 2), side + 3) for side in (height, width)))
    shapes = [data.draw(sizes)] * 3 if per_pixel else data.draw(st.lists(sizes, min_size=3, max_size=3))
    swap, mirror, pad_value = data.draw(st.booleans()), data.draw(st.booleans()), data.draw(st.sampled_from([0, 7]))
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    images = [random.integers(0, 256, (channels, *shape), np.uint8) for shape in shapes]
    images = [image * np.float32(0.37) for image in images] if storage == "float" else images
    mean = random.uniform(0, 255, (channels, *(shapes[0] if per_pixel else (1, 1)))).astype(np.float32)
    std = random.uniform(1, 99, channels)
    order = [2, 1, 0, 3][:channels] if swap and channels in (3, 4) else list(range(channels))

    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "mean.npy"), mean)
        module = LMDBDataModule(
            train=write_datums(Path(folder, "db"), [image_file(i) for i in images] if storage == "png" else images),
            mean=Path(folder, "mean.npy"),
            std=std.tolist(),
            scale=0.3,
            crop=(height, width),
            pad=pad,
            pad_value=pad_value,
            mirror=mirror,
            output_order="bgr" if swap else "rgb",
            **output,
        )
        batch = module.batch("train", [0, 1, 2] * 8, augment=True)

    if output.get("dtype") != "uint8":
        images = [(image - mean)[order] * np.float32(0.3 / std).reshape(-1, 1, 1) for image in images]
    else:
        images = [image[order] for image in images]
    legal = [legal_crops(image, (height, width), pad, pad_value, mirror) for image in images]
    for index, image in zip(batch["index"], batch["image"], strict=True):
        assert image.numpy().tobytes() in legal[index]
    layout = torch.channels_last if output.get("channels_last") else torch.contiguous_format
    assert batch["image"].is_contiguous(memory_format=layout)


@pytest.mark.parametrize(("center", "top", "left"), [("floor", 1, 2), ("ceil", 2, 2)])
def test_evaluation_takes_the_centre_and_never_pads_or_mirrors(tmp_path, center, top, left):
    images = random_images(20, (3, 8, 9))
    data = LMDBDataModule(val=write_datums(tmp_path / "db", images), crop=5, pad=3, mirror=True, center=center)
    np.testing.assert_array_equal(
        next(iter(data.val_dataloader()))["image"], images[..., top : top + 5, left : left + 5]
    )


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_resize_equals_torchvision(tmp_path, encoded, channels):
    images = [random_images(1, (channels, *size))[0] for size in [(20, 32), (32, 20), (5, 5), (9, 5)]]
    path = write_datums(tmp_path / "db", [image_file(image) for image in images] if encoded else images)
    pictures = [functional.to_pil_image(torch.from_numpy(image)) for image in images]
    squeezed = LMDBDataModule(test=path, resize=(9, 5)).batch("test", range(4))["image"]
    covering = LMDBDataModule(test=path, resize=8, keep_aspect=True).batch("test", range(4))["image"]
    for picture, first, second in zip(pictures, squeezed, covering, strict=True):
        assert torch.equal(first, functional.pil_to_tensor(functional.resize(picture, [9, 5])).float())
        assert torch.equal(second, functional.pil_to_tensor(functional.center_crop(functional.resize(picture, 8), 8)))


def test_random_resized_crops_are_resized_boxes(tmp_path):
    (image,) = random_images(1, (3, 9, 11))
    picture = Image.fromarray(image.transpose(1, 2, 0))
    boxes = [
        (t, le, h, w) for h, w in product(range(1, 10), range(1, 12)) for t in range(10 - h) for le in range(12 - w)
    ]
    legal = {np.asarray(functional.resized_crop(picture, *box, [8, 8])).tobytes(): box for box in boxes}
    path = write_datums(tmp_path / "db", [image_file(image)])
    data = LMDBDataModule(train=path, crop=8, random_resized_crop=True, dtype="uint8")
    crops = data.batch("train", [0] * 3000, augment=True)["image"].permute(0, 2, 3, 1).numpy()
    ours = np.array([legal[crop.tobytes()] for crop in crops])
    torch.manual_seed(0)
    theirs = np.array([RandomResizedCrop.get_params(picture, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.15)


@pytest.mark.parametrize("offset", [None, 1e6])
def test_statistics_come_from_the_training_split_alone(tmp_path, offset):
    images = random_images(600, (3, 4, 8)) // np.uint8([1, 2, 4]).reshape(3, 1, 1)
    images = images if offset is None else images + np.float32(offset)
    path = write_datums(tmp_path / "db", images)
    data = LMDBDataModule(train=path, test=path, val_fraction=0.5, mean="compute", std="compute", output_order="bgr")
    tested = data.batch("test", range(600))["image"]
    train = images[data.batch("train", range(300))["index"]][:, ::-1].astype(np.float64)
    mean, std = train.mean((0, 2, 3), keepdims=True), train.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose([data.statistics()[name] for name in ("mean", "std")], [mean.flat, std.flat], rtol=1e-11)
    np.testing.assert_allclose(tested, (images[:, ::-1] - mean) / std, atol=1e-5 if offset is None else 2e-3)


def test_a_constant_channel_does_not_divide_by_zero(tmp_path):
    data = LMDBDataModule(train=write_datums(tmp_path / "db", np.full((2, 1, 8, 8), 9, np.uint8)), std="compute")
    assert data.statistics() == {"mean": [9.0], "std": [1.0]}


def test_statistics_meant_for_pixels_on_0_to_1_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="do not suit pixels on 0-255"):
        LMDBDataModule(train=write_datums(tmp_path / "db", random_images(2)), mean=0.45, std=0.22).setup()


def test_cifar10_presets_follow_the_output_order(tmp_path):
    write_datums(tmp_path / "cifar10_test_lmdb", random_images(2, (3, 32, 32)))
    rgb, bgr = (CIFAR10DataModule(root=tmp_path, output_order=order).batch("test", [1]) for order in ("rgb", "bgr"))
    assert torch.equal(rgb["image"].flip(1), bgr["image"])


def test_cifar10_follows_a_new_root_when_loaded_from_a_checkpoint(tmp_path):
    for root, count in (("old", 4), ("new", 6)):
        (tmp_path / root).mkdir()
        write_datums(tmp_path / root / "cifar10_train_lmdb", random_images(count))
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), CIFAR10DataModule(root=tmp_path / "old", crop=8))
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    loaded = CIFAR10DataModule.load_from_checkpoint(tmp_path / "saved.ckpt", root=tmp_path / "new")
    assert loaded.batch("train", [5])["image"].shape == (1, 3, 8, 8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"crop": 9}, DataError, r"record 0 .* is 8x8 pixels, but the crop of 9x9"),
        ({"crop": 10, "pad": 1, "val_fraction": 0.5}, DataError, "pad applies to training only"),
        ({"crop": 9, "resize": 8}, ConfigError, "larger than resize"),
        ({"crop": (1, 2, 3)}, ConfigError, r"\(height, width\)"),
        ({"resize": 10**6}, ConfigError, "above the limit"),
        ({"pad": 10**9}, ConfigError, "above the limit"),
        ({"mean": [1, 2]}, ConfigError, r"is \(2,\), but the images have 3 channel"),
        ({"mean": "absent.npy"}, DataError, "absent.npy.*No such file"),
        ({"mean": np.zeros((3, 9, 9))}, DataError, "mean.npy is 9x9 pixels"),
        ({"mean": np.zeros((8, 8, 3))}, DataError, r"Save it as \(channels, height, width\)"),
        ({"mean": np.array([{}, {}, {}])}, DataError, "mean.npy"),
        ({"mean": b"not protobuf"}, DataError, "not a Caffe BlobProto"),
        ({"mean": np.zeros((3, 8, 8)), "random_resized_crop": True, "crop": 4}, ConfigError, "moves pixels"),
        ({"mean": float("nan")}, ConfigError, "NaN"),
        ({"std": [1, 0, 1]}, ConfigError, "above 0"),
        ({"dtype": "uint8", "pad_value": -1}, ConfigError, "pad_value"),
    ],
)
def test_bad_options_fail_by_the_end_of_setup(tmp_path, options, error, message):
    if isinstance(options.get("mean"), np.ndarray):
        np.save(tmp_path / "mean.npy", options["mean"])
        options = options | {"mean": tmp_path / "mean.npy"}
    elif isinstance(options.get("mean"), bytes):
        (tmp_path / "mean.binaryproto").write_bytes(options["mean"])
        options = options | {"mean": tmp_path / "mean.binaryproto"}
    with pytest.raises(error, match=message):
        LMDBDataModule(**{"train": write_datums(tmp_path / "db", random_images(4))} | options).setup("fit")


@pytest.mark.parametrize("options", [{}, {"crop": 8}, {"on_error": "skip"}], ids=str)
def test_one_small_record_among_many_is_named_when_it_is_reached(tmp_path, options):
    images = list(random_images(300))
    images[1] = images[1][:, :7]
    data = LMDBDataModule(train=write_datums(tmp_path / "db", images), **options)
    with pytest.raises(DataError, match=r"record 1 \(key '00000001'\) is 7x8 pixels.*resize"):
        list(data.train_dataloader())
