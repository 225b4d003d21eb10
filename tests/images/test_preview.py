import numpy as np
import pytest

from feedline.datamodules import LMDBDataModule
from support.lmdbs import random_images, write_datums

IMAGES = random_images(10)


def tile(sheet, number, side):
    """Undoes the sheet's layout: 8 columns of 96 pixels with gaps of 4, and 18 more for a label."""
    top, left = 4 + number // 8 * 118, 4 + number % 8 * 100
    return sheet.pixels[:, top : top + 96 : 96 // side, left : left + 96 : 96 // side]


@pytest.mark.parametrize(
    "options",
    [
        {"mean": [10, 200, 90], "std": [3, 50, 7], "scale": 0.1},
        {"mean": "compute", "std": "compute", "output_order": "bgr", "channels_last": True},
        {"mean": "mean.npy", "output_order": "bgr", "pad": 3},
        {"dtype": "uint8", "mean": 5},
    ],
    ids=str,
)
def test_previews_show_the_true_pixels_and_their_labels(tmp_path, options):
    np.save("mean.npy", random_images(1, seed=1)[0])
    path = write_datums(tmp_path / "db", IMAGES[:, ::-1])
    data = LMDBDataModule(train=path, stored_order="bgr", crop=6, classes=["cat", "=dog"], **options)
    sheet = data.preview(data.batch("train", range(10)))["image"]
    assert all(np.array_equal(tile(sheet, number, 6), IMAGES[number, :, 1:7, 1:7]) for number in range(10))
    assert sheet.caption.startswith("cat, =dog, 2, 3")
    assert sheet.pixels[:, 100:118, 4:100].min() < 100  # the label is drawn


def test_float_records_of_two_channels_are_stretched(tmp_path):
    data = LMDBDataModule(val=write_datums(tmp_path / "db", IMAGES[:, :2] / np.float32(-1000)))
    shown = tile(data.preview(data.batch("val", range(10)))["image"], 0, 8)
    assert np.array_equal(shown[0], 255 - IMAGES[0, 0])
