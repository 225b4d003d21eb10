"""Files that Caffe and other people's programs wrote."""

import numpy as np
import pytest
import torch

from feedline import ConfigError
from feedline.codecs.caffe import parse_blob
from feedline.datamodules import CIFAR10DataModule, LMDBDataModule
from support.lmdbs import pillow_pixels, read_entries

BGR = {"stored_order": "bgr", "output_order": "bgr"}


def everything(path, **options):
    (batch,) = LMDBDataModule(test=path, batch_size=10**5, **options).test_dataloader()
    return batch


@pytest.mark.parametrize(
    ("name", "database", "options"),
    [
        ("raw_bgr_crop27_meanfile_scale0.5", "imageset/raw_bgr", {"crop": 27, "mean": "imageset", "scale": 0.5, **BGR}),
        ("encoded_png_meanvalue", "imageset/encoded_png", {"mean": [104, 117, 123], **BGR}),
        ("gray_scale256", "imageset/gray", {"scale": 1 / 256}),
        ("mixed_sizes_crop25", "imageset/mixed_sizes", {"crop": 25, **BGR}),
        ("float_data", "imageset/float_data", {}),
        ("cifar10_test_first32_meanfile", "cifar10/cifar10_test_lmdb", {"mean": "cifar10"}),
    ],
)
@pytest.mark.sampled(3)
def test_batches_equal_caffes_data_layer(real_data, name, database, options):
    expected = np.load(real_data / f"caffe/expected/{name}.npz")
    if isinstance(options.get("mean"), str):
        options = options | {"mean": real_data / "caffe" / options["mean"] / "mean.binaryproto"}
    data = LMDBDataModule(test=real_data / "caffe" / database, batch_size=len(expected["data"]), **options)
    batch = next(iter(data.test_dataloader()))
    np.testing.assert_array_equal(batch["image"], expected["data"], strict=True)
    np.testing.assert_array_equal(batch["label"], expected["label"])


@pytest.mark.parametrize(("database", "tolerance"), [("raw_bgr", 0), ("encoded_png", 0), ("encoded_jpg", 4)])
def test_every_route_gives_the_source_images_in_rgb(real_data, database, tolerance):
    folder = real_data / "caffe/imageset"
    sources = np.stack([pillow_pixels(file) for file in sorted((folder / "images").iterdir())])
    images = everything(folder / database, stored_order="bgr")["image"].numpy()
    assert abs(images - sources).mean() <= tolerance
    centred = everything(folder / database, stored_order="bgr", mean=folder / "mean.binaryproto")["image"]
    assert centred.mean(0).abs().mean() <= tolerance + 1e-4


def test_cats_and_cars(real_data):
    folder = real_data / "lmdb/cats_cars"
    with pytest.raises(ConfigError, match="store BGR"):
        everything(folder / "test_lmdb")
    batch = everything(folder / "test_lmdb", stored_order="bgr")
    assert sorted(batch["label"].tolist()) == [0] * 4 + [1] * 4
    for name, label in (("c8", 0), ("cr9", 1)):
        source = torch.tensor(pillow_pixels(folder / f"source_images/{name}.jpeg")).float()
        resized = torch.nn.functional.interpolate(source[None], 256, mode="bilinear")
        gap, closest = (batch["image"] - resized).abs().mean((1, 2, 3)).min(0)
        assert gap < 1 and batch["label"][closest] == label
    centred = everything(folder / "test_lmdb", stored_order="bgr", mean=folder / "test_mean.binaryproto")["image"]
    assert not centred.sum(0).any()


def test_coiss(real_data):
    folder = real_data / "lmdb/coiss"
    batch = everything(folder / "test_lmdb", stored_order="bgr", mean=folder / "mean.binaryproto")
    assert batch["label"].bincount().tolist() == [55, 325]
    assert batch["image"].shape == (380, 3, 32, 32) and batch["image"].double().mean(0).abs().max() < 1e-5


def test_word_images(real_data):
    entries = read_entries(real_data / "lmdb/ocr/imgs.lmdb")
    data = LMDBDataModule(test=real_data / "lmdb/ocr/imgs.lmdb", resize=(32, 100))
    (batch,) = data.test_dataloader()
    assert batch["image"].shape == (10, 3, 32, 100)
    assert batch["label"] == [entries[b"label-%09d" % number].decode() for number in range(1, 11)]
    assert data.collate_fn(list(data.dataset("test")))["label"] == batch["label"]
    for index in range(10):
        expected = pillow_pixels(entries[b"image-%09d" % (index + 1)])
        np.testing.assert_array_equal(data.dataset("test").dataset.images.read(index).pixels, expected)


def test_both_styles_of_mean_file(real_data):
    new = parse_blob((real_data / "lmdb/means/cifar100_mean.binaryproto").read_bytes())
    old = parse_blob((real_data / "lmdb/means/digits_style_mean.binaryproto").read_bytes())
    assert (new.shape, old.shape) == ((1, 3, 32, 32), (1, 3, 256, 256))
    assert [*new.mean((0, 2, 3)), old.mean()] == pytest.approx([129.30, 124.07, 112.43, 245.58], abs=0.01)


def test_cifar10_preset(real_data):
    root = real_data / "caffe/cifar10"
    value = read_entries(root / "cifar10_test_lmdb")[b"00007"]
    pixels = np.frombuffer(value, np.uint8, 3072, 9).reshape(3, 32, 32)
    expected = (pixels - np.reshape([125.3, 123.0, 113.9], (3, 1, 1))) / np.reshape([63.0, 62.1, 66.7], (3, 1, 1))
    data = CIFAR10DataModule(root=root)
    assert (len(data.dataset("train")), len(data.dataset("test")), data.split_names("val")) == (10_000, 2_000, [])
    np.testing.assert_allclose(data.dataset("test")[7]["image"], expected, atol=1e-6)
    cropped = CIFAR10DataModule(root=root, crop=27).dataset("test")[7]["image"]
    np.testing.assert_allclose(cropped, expected[:, 3:30, 3:30], atol=1e-6)
    assert len(data.batch("train", [0] * 4000, augment=True)["image"].unique(dim=0)) == 9 * 9 * 2
