"""Each kind of picture is read with the right pixels, or is refused without being called damaged."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from feedline.codecs import decode_image, decode_picture, image_formats, is_image_file
from feedline.codecs.rasters import Asked
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.storage.failures import reading

ROWS, COLUMNS = np.mgrid[:16, :24]
RAMP = np.stack([COLUMNS * 10, ROWS * 15, np.full_like(ROWS, 90)], -1).astype(np.uint8)


def heic(name):
    """RAMP as pillow-heif wrote it: `turned` a quarter clockwise, `deep` with 10 bits, `grey` its red with 10 bits."""
    return (Path(__file__).parent / "heic" / f"{name}.heic").read_bytes()


def saved(kind, pixels=RAMP, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff_with(tags):
    directory = TiffImagePlugin.ImageFileDirectory_v2()
    directory.update(tags)
    return saved("TIFF", tiffinfo=directory)


READ = {
    "avif": (lambda: saved("AVIF", quality=100, subsampling="4:4:4"), RAMP, 3),
    "avif of 10 bits": (lambda: imagecodecs.avif_encode(RAMP.astype(np.uint16) * 4, 100, bitspersample=10), RAMP, 2),
    "grey heic of 10 bits": (lambda: heic("grey"), RAMP[..., :1], 6),
    "jp2": (lambda: saved("JPEG2000"), RAMP, 0),
    "j2k": (lambda: saved("JPEG2000", no_jp2=True), RAMP, 0),
    "pbm": (lambda: saved("PPM", ROWS > COLUMNS), (ROWS > COLUMNS)[..., None] * 255, 0),
    "heic": (lambda: heic("turned"), np.rot90(RAMP, -1), 6),
    "heic of 10 bits": (lambda: heic("deep"), RAMP, 6),
}
NOT_READ = {
    "JPEG XL": lambda: imagecodecs.jpegxl_encode(RAMP),
    "JPEG XR": lambda: imagecodecs.jpegxr_encode(RAMP),
    "QOI": lambda: imagecodecs.qoi_encode(RAMP),
    "camera RAW": lambda: tiff_with({50706: b"\1\4\0\0"}),
    "RAW files": lambda: tiff_with({254: 1, 330: 8}),
    "where grey or colour of 8 bits is expected": lambda: saved("PNG", ROWS.astype(np.uint16)),
}


@pytest.mark.parametrize("kind", READ)
def test_a_picture_has_its_pixels_and_a_cut_one_is_damaged(kind):
    make, expected, tolerance = READ[kind]
    content = make()
    assert is_image_file(content)
    np.testing.assert_allclose(
        decode_picture(memoryview(content), Asked()).pixels.astype(int), expected, atol=tolerance
    )
    for size in (len(content) // 2, len(content) - 10):
        with pytest.raises(DecodeError) as caught:
            decode_image(content[:size])
        assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize("reason", NOT_READ)
def test_a_valid_picture_that_is_not_read_needs_no_repair(reason):
    content = NOT_READ[reason]()
    assert is_image_file(content)
    with pytest.raises(DataError, match=reason) as caught, reading("a picture"):
        decode_image(content)
    assert "Repair" not in str(caught.value)


def test_heic_names_its_extra_where_that_is_missing(monkeypatch):
    assert ".heic" not in image_formats.unreadable_images()
    monkeypatch.setattr(image_formats, "find_spec", lambda _: None)
    assert "'heic' extra" in image_formats.unreadable_images()[".heic"]
    with pytest.raises(UnsupportedError, match="'heic' extra"):
        decode_image(heic("deep"))


def test_reading_heic_leaves_the_users_pillow_as_it_was():
    decode_picture(heic("deep"), Asked())
    assert ".heic" not in Image.registered_extensions()


def test_a_phones_photograph_is_upright(real_data):
    assert decode_image((real_data / "oriented" / "arrow.heic").read_bytes()).shape == (4032, 3024, 3)
