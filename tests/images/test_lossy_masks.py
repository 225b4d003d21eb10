import numpy as np
import pytest
from PIL import Image

from feedline.datamodules import ImageDataModule
from feedline.errors import DataError

MASK = np.tri(16, dtype=np.uint8) * 255


def served(root, suffix, options, **arguments):
    for name in ("images", "masks"):
        (root / name).mkdir(exist_ok=True)
    Image.new("RGB", MASK.shape).save(root / "images/a.png")
    Image.fromarray(MASK).save(root / f"masks/a.{suffix}", **options)
    data = ImageDataModule(train=root / "images", masks=root / "masks", **arguments)
    return data.batch("train", [0])["mask"][0].numpy()


@pytest.mark.parametrize(("suffix", "options"), [("webp", {}), ("webp", {"xmp": b"<a/>"}), ("avif", {})])
def test_a_lossy_mask_needs_a_palette(tmp_path, suffix, options):
    with pytest.raises(DataError, match="blurred edges"):
        served(tmp_path, suffix, options)
    np.testing.assert_array_equal(served(tmp_path, suffix, options, palette=[0, 255]), MASK // 255)


@pytest.mark.parametrize("options", [{}, {"xmp": b"VP8 "}])
def test_a_lossless_webp_holds_class_numbers(tmp_path, options):
    np.testing.assert_array_equal(served(tmp_path, "webp", {"lossless": True, **options}), MASK)
