"""Deep, float, multiband and multi-page files keep every level, band and page."""

import io
import struct
import tracemalloc
import zlib

import albumentations as A
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, PngImagePlugin
from torchvision.transforms import v2

from feedline import cli
from feedline.cli import convert
from feedline.codecs import decode_image, decode_picture, rasters
from feedline.codecs.rasters import Asked
from feedline.datamodules import ImageDataModule, LMDBDataModule
from feedline.errors import ConfigError, DataError, DecodeError, UnsupportedError
from support.pictures import encoded, write_files

LEVELS = np.random.default_rng(0).integers(0, 2**16, (32, 32, 13), np.uint16)
RGB, GREY, BYTES = LEVELS[..., :3].copy(), LEVELS[..., :1].copy(), (LEVELS >> 8).astype(np.uint8)
PLANES, TWELVE = LEVELS.transpose(2, 0, 1), RGB >> 4
FLOATS = (LEVELS / 7 - 1000).astype(np.float32)


def tiff(*pages, byteorder=None, bigtiff=False, **options):
    with tifffile.TiffWriter(file := io.BytesIO(), byteorder=byteorder, bigtiff=bigtiff) as writer:
        for page in pages:
            writer.write(page, **{"photometric": "minisblack"} | options)
    return file.getvalue()


def bands(values, **options):
    return tiff(values, planarconfig="contig", **options)


def infrared(values):
    return tiff(values[..., :4], photometric="rgb", extrasamples=["unspecified"])


def one_page_stack(values):
    tifffile.imwrite(file := io.BytesIO(), values, imagej=True, truncate=True)
    return file.getvalue()


def on_255(values, bits=16):
    return values / (2**bits - 1) * 255


def batch(folder, files, **options):
    return ImageDataModule(val=write_files(folder, files), **options).batch("val", range(len(files)))


def images(folder, files, **options):
    return batch(folder, files, **options)["image"].permute(0, 2, 3, 1).numpy()


FILES = {
    "grey PNG": (lambda: imagecodecs.png_encode(GREY), on_255(GREY)),
    "colour PNG": (lambda: imagecodecs.png_encode(RGB), on_255(RGB)),
    "PNG with alpha": (lambda: imagecodecs.png_encode(LEVELS[..., :4].copy()), on_255(RGB)),
    "grey PNG with alpha": (lambda: imagecodecs.png_encode(LEVELS[..., :2].copy()), on_255(GREY)),
    "PPM": (lambda: b"P6\n# a note\n32 32\n4095\n" + TWELVE.astype(">u2").tobytes(), on_255(TWELVE, 12)),
    "JPEG": (lambda: imagecodecs.jpeg8_encode(GREY >> 4, lossless=True, bitspersample=12), on_255(GREY >> 4, 12)),
    "JPEG 2000": (lambda: imagecodecs.jpeg2k_encode(TWELVE, bitspersample=12), on_255(TWELVE, 12)),
    "JPEG 2000 of bands": (lambda: imagecodecs.jpeg2k_encode(BYTES[..., :5].copy(), planar=False), BYTES[..., :5]),
    "JPEG 2000 with alpha": (lambda: encoded(BYTES[..., :4].copy(), "JPEG2000"), BYTES[..., :3]),
    "AVIF": (lambda: imagecodecs.avif_encode(TWELVE, 100, bitspersample=12, speed=10), on_255(TWELVE, 12)),
    "grey TIFF": (lambda: tiff(PLANES[0], byteorder=">"), on_255(GREY)),
    "inverted TIFF": (lambda: tiff(PLANES[0], photometric="miniswhite"), on_255(~GREY)),
    "colour TIFF": (lambda: tiff(RGB, photometric="rgb", compression="lzw", tile=(16, 16)), on_255(RGB)),
    "bands": (lambda: bands(LEVELS), on_255(LEVELS)),
    "planes": (lambda: tiff(PLANES, planarconfig="separate", compression="zstd"), on_255(LEVELS)),
    "pages": (lambda: tiff(*BYTES.transpose(2, 0, 1)), BYTES),
    "colour pages": (lambda: tiff(BYTES[..., :3], BYTES[..., 3:6], photometric="rgb"), BYTES[..., :6]),
    "stack in one page": (lambda: one_page_stack(PLANES), on_255(LEVELS)),
    "pyramid": (lambda: tiff(PLANES[0], PLANES[0, ::2, ::2]), on_255(GREY)),
    "near-infrared": (lambda: infrared(BYTES), BYTES[..., :4]),
    "BigTIFF": (lambda: tiff(*BYTES.transpose(2, 0, 1), bigtiff=True), BYTES),
    "floats": (lambda: bands(FLOATS, byteorder=">"), FLOATS),
    "signed": (lambda: tiff(PLANES[0].view(np.int16)), GREY.view(np.int16)),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_keeps_all_its_values_and_a_cut_one_is_damaged(kind):
    make, expected = FILES[kind]
    content = bytes(make())
    pixels = decode_picture(memoryview(content), Asked()).pixels
    assert pixels.shape == expected.shape
    np.testing.assert_allclose(pixels, expected, rtol=1e-7)
    with pytest.raises(DecodeError) as caught:
        decode_picture(content[: len(content) // 2], Asked())
    assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_deep_file_is_turned_as_a_plain_one(orientation):
    tag = [(274, "H", 1, orientation)]
    plain = Image.open(io.BytesIO(tiff(BYTES[:9, :, :3], photometric="rgb", extratags=tag)))
    deep = tiff(BYTES[:9, :, :3].astype(np.uint16) * 257, photometric="rgb", extratags=tag)
    assert np.array_equal(decode_picture(deep, Asked()).pixels, ImageOps.exif_transpose(plain))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("pack", [False, True])
def test_a_deep_file_that_the_probe_misses_keeps_its_levels(tmp_path, pack):
    files = {f"{n:03}.png": encoded(BYTES[..., :3].copy()) for n in range(130)}
    files["001.png"] = imagecodecs.png_encode(RGB)
    found = images(tmp_path / "set", files, pack=pack)
    np.testing.assert_allclose(found[:2], [BYTES[..., :3], on_255(RGB)], rtol=1e-7)
    with pytest.raises(DataError, match="001.png holds .* more than 8 bits.*dtype='float32'"):
        images(tmp_path / "set", files, pack=pack, dtype="uint8")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("place", ["000.tif", "001.tif"])
@pytest.mark.parametrize(
    ("usual", "odd", "options", "message"),
    [
        (tiff(PLANES[0]), tiff(FLOATS[..., 0]), {}, "holds floats.*no common scale"),
        (tiff(FLOATS[..., 0]), tiff(PLANES[0]), {"pack": True}, "holds more than 8 bits.*no common scale"),
        (encoded(BYTES[..., :3].copy()), infrared(BYTES), {}, "has 4 channel.*channels=3 keeps"),
        (infrared(BYTES), encoded(BYTES[..., :3].copy()), {"channels": 4}, "has 3 channel.*made up"),
        (tiff(PLANES[0]), tiff(*PLANES[:2]), {"channels": 1}, "has 2 channel.*channels=2"),
    ],
    ids=["floats", "integers", "one band more", "one band less", "pages"],
)
def test_a_file_that_fits_no_batch_is_named_and_never_skipped(tmp_path, place, usual, odd, options, message):
    files = {f"{n:03}.tif": usual for n in range(130)} | {place: odd}
    with pytest.raises(DataError, match=f"{place} {message}"):
        images(tmp_path / "set", files, on_error="skip", **options)


def test_bands_are_dropped_or_converted_only_on_request():
    assert np.array_equal(decode_image(infrared(BYTES), 3, bgr=True), BYTES[..., 2::-1])
    grey = decode_picture(imagecodecs.png_encode(RGB), Asked(1)).pixels
    np.testing.assert_allclose(grey[..., 0], on_255(RGB) @ [0.299, 0.587, 0.114], rtol=1e-6)
    coloured = decode_picture(tiff(PLANES[0]), Asked(4)).pixels
    np.testing.assert_allclose(coloured, np.dstack([on_255(GREY)] * 3 + [np.full((32, 32), 255)]), rtol=1e-7)


def test_statistics_resizing_packing_and_previews_take_all_bands(tmp_path):
    source = write_files(tmp_path / "set", {"a.tif": bands(LEVELS), "b.tif": bands(LEVELS // 3)})
    data = ImageDataModule(train=source, mean="compute", std="compute", resize=20, pack=True, channels=13)
    stored = torch.from_numpy(on_255(np.stack([PLANES, PLANES // 3])))
    std, mean = torch.std_mean(stored, (0, 2, 3), correction=0, keepdim=True)
    found = data.batch("train", [0, 1])
    expected = (F.interpolate(stored, 20, mode="bilinear", antialias=True) - mean) / std
    torch.testing.assert_close(found["image"], expected.float())
    assert data.preview(found)["image"].pixels.std() > 10


@pytest.mark.parametrize(
    ("dtype", "mark", "stated", "divisor"),
    [
        ("uint8", 0, "0", 1),
        ("uint16", 65535, "65535", 257),
        ("int16", -9999, "-9999", 1),
        ("float32", np.finfo(np.float32).min, "-3.40282e+38", 1),
        ("float64", np.finfo(np.float64).min, "-1.7976931348623157e+308", 1),
        ("float32", np.nan, "nan", 1),
        ("float32", np.nan, None, 1),
    ],
)
@pytest.mark.parametrize("pack", [False, True])
def test_statistics_leave_out_what_was_not_measured(tmp_path, dtype, mark, stated, divisor, pack):
    random = np.random.default_rng(0)
    values = random.integers(1, 200, (2, 6, 8, 3)).astype(dtype)
    is_missing = random.random(values.shape) < 0.3
    tags = [(42113, "s", 0, stated)] if stated else []
    for number, each in enumerate(np.where(is_missing, np.array(mark, dtype), values)):
        tifffile.imwrite(tmp_path / f"{number}.tif", each, photometric="rgb", extratags=tags)
    found = ImageDataModule(train=tmp_path, mean="compute", std="compute", pack=pack).statistics()
    measured = np.ma.array(values.astype(float) / divisor, mask=is_missing).reshape(-1, 3)
    np.testing.assert_allclose([found["mean"], found["std"]], [measured.mean(0), measured.std(0)], rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "mark", "divisor"),
    [("uint16", 65535, 257), ("int16", -9999, 1), ("float32", -3.4e38, 1), ("float32", np.nan, 1)],
)
@pytest.mark.parametrize("pack", [False, True])
def test_gaps_reach_batches_as_the_mean_of_their_image(tmp_path, dtype, mark, divisor, pack):
    tags = [] if np.isnan(mark) else [(42113, "s", 0, str(mark))]
    for name, values in {"0.tif": [[10, mark, 30]], "1.tif": [[mark] * 3]}.items():
        tifffile.imwrite(tmp_path / name, np.array(values, dtype), photometric="minisblack", extratags=tags)
    found = ImageDataModule(train=tmp_path, mean="compute", pack=pack).batch("train", [0, 1])["image"]
    np.testing.assert_allclose(found.flatten() * divisor, [-10, 0, 10, -20, -20, -20], atol=1e-4)


def test_an_old_checkpoint_keeps_the_statistics_that_counted_no_data(tmp_path):
    values = np.array([[0, 100]], np.uint8)
    tifffile.imwrite(tmp_path / "0.tif", values, extratags=[(42113, "s", 0, "0")])
    data = ImageDataModule(train=tmp_path, mean="compute")
    data.take_meaning({"settings": {"mean": "compute", "the computed mean": [50.0]}, "stream": {}})
    with pytest.warns(UserWarning, match="holds no statistics"):
        assert data.batch("train", [0])["image"].flatten().tolist() == [-50, 50]


def test_augment_gets_white_as_one_and_each_file_at_its_own_depth(tmp_path):
    files = {"a.png": imagecodecs.png_encode(RGB), "b.png": encoded(BYTES[..., :3].copy())}
    kinds = set()

    def inverted(image):
        kinds.add(isinstance(image, Image.Image))
        return v2.functional.invert(image)

    for options in ({}, {"crop": 32}):
        found = images(tmp_path, files, eval_augment=inverted, **options)
        np.testing.assert_allclose(found, [255 - on_255(RGB), 255 - BYTES[..., :3]], atol=1e-4)
    assert kinds == {False, True}


def test_augment_takes_no_fourth_band_for_alpha(tmp_path):
    resize = v2.Resize(16)
    found = batch(tmp_path, {"a.tif": infrared(BYTES)}, eval_augment=resize, dtype="uint8")["image"][0]
    assert torch.equal(found, resize(torch.from_numpy(BYTES[..., :4].copy()).permute(2, 0, 1)))


@pytest.mark.parametrize("flip", [v2.RandomHorizontalFlip(1), A.Compose([A.HorizontalFlip(p=1), A.Resize(32, 32)])])
@pytest.mark.slow
def test_a_second_image_keeps_its_bands_and_stored_values(tmp_path, flip):
    write_files(tmp_path, {"clean/a.tif": bands(LEVELS)})
    options = {"columns": {"clean": f"{tmp_path}/clean/{{stem}}.tif"}, "eval_augment": flip}
    found = batch(tmp_path / "noisy", {"a.tif": bands(LEVELS)}, **options)
    assert np.array_equal(found["clean"][0], PLANES[..., ::-1])
    np.testing.assert_allclose(found["image"][0], on_255(PLANES[..., ::-1]), rtol=1e-6)


def test_imagenets_statistics_hold_for_deep_files_and_need_white_for_floats(tmp_path):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    expected, named = (RGB[None] / 65535 - mean) / std, {"mean": "imagenet", "std": "imagenet"}
    deep, floats = {"a.png": imagecodecs.png_encode(RGB)}, {"a.tif": tiff(RGB / 65535, photometric="rgb")}
    np.testing.assert_allclose(images(tmp_path / "deep", deep, **named), expected, atol=1e-5)
    for options in (named, {"mean": mean, "std": std}):
        np.testing.assert_allclose(images(tmp_path / "floats", floats, pixel_range=1, **options), expected, atol=1e-5)
    with pytest.raises(ConfigError, match="pixel_range=1"):
        images(tmp_path / "floats", floats, **named)
    with pytest.raises(ConfigError, match="pixel_range=1"):
        images(tmp_path / "deep", deep, mean=mean, std=std)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("flags", [[], ["--encoded"], ["--encoded", "--resize", "32"]])
def test_convert_keeps_every_level_and_band(tmp_path, flags):
    source = write_files(tmp_path / "set", {"a/1.tif": bands(LEVELS)})
    convert.run("convert", [str(source), str(tmp_path / "db"), *flags])
    found = LMDBDataModule(val=tmp_path / "db").batch("val", [0])["image"][0]
    np.testing.assert_allclose(found, on_255(PLANES), rtol=1e-7)
    write_files(source, {"a/2.tif": bands(FLOATS)})
    with pytest.raises(DataError, match="2.tif has 13 channel.* of floats, and a/1.tif"):
        convert.run("convert", [str(source), str(tmp_path / "mixed"), *flags])


@pytest.mark.slow
def test_inspect_describes_dim_bands(tmp_path, capsys):
    source = write_files(tmp_path / "set", {f"{name}/1.tif": bands(LEVELS >> 8) for name in "ab"})
    cli.main(["inspect", str(source)])
    report = capsys.readouterr().out
    assert "13x32x32" in report and "more than 8 bits" in report


def test_large_profiles_and_texts_are_no_damage_and_pillows_limit_stays():
    texts, pixels = PngImagePlugin.PngInfo(), BYTES[..., :3].copy()
    texts.add_text("workflow", "x" * 2**21, zip=True)
    for content in (encoded(pixels, pnginfo=texts), encoded(pixels, icc_profile=bytes(2**21))):
        assert np.array_equal(decode_image(content), pixels)
        with pytest.raises(ValueError, match="too large"):
            Image.open(io.BytesIO(content))


def with_tags(content, **values):
    file = io.BytesIO(content)
    with tifffile.TiffFile(file) as opened:
        for name, value in values.items():
            opened.pages[0].tags[name].overwrite(value)
    return file.getvalue()


def png_claiming(side):
    content = bytes(imagecodecs.png_encode(RGB))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: png_claiming(20_000), "above the limit"),
        (lambda: b"P6 20000 20000 65535\n", "above the limit"),
        (lambda: with_tags(bands(LEVELS), ImageWidth=20_000, ImageLength=20_000), "above the limit"),
        (lambda: with_tags(bands(LEVELS), ImageWidth=9000, ImageLength=9000, RowsPerStrip=9000), "decoded bytes"),
        (lambda: with_tags(bands(LEVELS, tile=(32, 32)), TileWidth=2**15, TileLength=2**15), "tiles"),
        (lambda: with_tags(bands(LEVELS, tile=(32, 32)), ImageWidth=5000, ImageLength=5000), "missing"),
        (lambda: tiff(PLANES[0], PLANES[0, :20]), "separate files"),
    ],
)
def test_a_header_is_judged_before_memory_is_taken(make, message):
    content = make()
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match=message):
            decode_picture(content, Asked())
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_only_what_pillow_cannot_read_needs_the_extra(monkeypatch):
    monkeypatch.setattr(rasters, "find_spec", lambda _: None)
    for content in (tiff(PLANES[0]), imagecodecs.png_encode(GREY), tiff(BYTES[..., :3], photometric="rgb")):
        assert decode_picture(content, Asked()).pixels.shape[:2] == (32, 32)
    for content in (bands(LEVELS), imagecodecs.png_encode(RGB)):
        with pytest.raises(UnsupportedError, match="'deep' extra"):
            decode_picture(content, Asked())


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [True, False])
def test_a_gpu_gets_every_level_and_band(tmp_path, resident):
    source = write_files(tmp_path / "set", {"a.tif": bands(LEVELS), "b.tif": bands(BYTES)})
    (found,) = ImageDataModule(val=source, device="cuda", resident=resident, batch_size=2).val_dataloader()
    np.testing.assert_allclose(found["image"].cpu().permute(0, 2, 3, 1), [on_255(LEVELS), BYTES], rtol=1e-7)
