"""Every route gives the pixels of Pillow's `exif_transpose`, or with `exif=False` those of Pillow alone."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from feedline.cli import convert
from feedline.codecs import decode_image, decode_picture
from feedline.codecs.jpeg import parts
from feedline.codecs.rasters import Asked
from feedline.datamodules import ImageDataModule, LMDBDataModule
from feedline.errors import DataError
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.jpegs import assert_same_pixels, random_box
from support.pictures import encoded, picture, write_files

ORIENTATIONS = range(1, 9)
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def note(orientation, order=">"):
    exif = Image.Exif()
    exif.endian = order
    exif.update({271: "camera", 274: orientation})
    return exif


def opened(content):
    return Image.open(io.BytesIO(content))


def upright(content):
    return np.asarray(ImageOps.exif_transpose(opened(content)))


def photographs(size=(40, 56)):
    return {f"a/{n}.jpg": encoded(picture(n, size), "JPEG", exif=note(n), quality=95) for n in ORIENTATIONS}


def as_upright_files(files):
    return {name.replace(".jpg", ".png"): encoded(upright(content)) for name, content in files.items()}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_each_format_is_turned_once_or_left_as_pillow_leaves_it(kind):
    for orientation in ORIENTATIONS:
        content = encoded(picture(0, (9, 14)), kind, exif=note(orientation, "<>"[orientation % 2]))
        expected = upright(content)
        assert expected.shape[:2] == ((14, 9) if orientation > 4 else (9, 14))
        assert np.array_equal(decode_image(memoryview(content)), expected)
        assert np.array_equal(decode_image(content, 4)[..., :3], expected)
        assert np.array_equal(decode_picture(content, Asked(exif=False)).pixels, opened(content))


def test_an_orientation_counts_wherever_pillow_finds_one():
    pixels, exif = picture(0, (9, 14)), note(6).tobytes()
    in_xmp, in_hex = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    in_xmp.add_itxt("XML:com.adobe.xmp", XMP, zip=True)
    in_hex.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}\n", zip=True)
    files = [encoded(pixels, pnginfo=info) for info in (in_xmp, in_hex)]
    files += [encoded(pixels, kind, xmp=XMP.encode()) for kind in ("JPEG", "WEBP")]
    files.append(encoded(pixels, "JPEG", xmp=XMP.encode(), exif=note(8)))
    early = encoded(pixels, exif=exif)
    start, stop = early.index(b"eXIf") - 4, early.index(b"IDAT") - 4
    files.append(early[:start] + early[stop:-12] + early[start:stop] + early[-12:])
    for content in files:
        assert np.array_equal(decode_image(content), upright(content)) and len(upright(content)) == 14


@pytest.mark.parametrize("exif", [note(0).tobytes(), note(9).tobytes(), note(6).tobytes()[:20], b"Exif\0\0junk"])
def test_a_senseless_note_turns_nothing(exif):
    assert decode_image(encoded(picture(0, (9, 14)), "JPEG", exif=exif)).shape == (9, 14, 3)


def test_a_part_of_a_turned_jpeg_has_the_upright_pixels(monkeypatch):
    monkeypatch.setattr(parts, "LEAST_BYTES", 0)
    generator = random.Random(0)
    for content in photographs((131, 173)).values():
        whole = upright(content)
        for _ in range(20):
            box = random_box((len(whole) // 2, whole.shape[1]), generator)
            box = box._replace(top=box.top + generator.choice([0, len(whole) - len(whole) // 2]))
            assert_same_pixels(parts.decode_part(content, 3, False, lambda _, box=box: box), box, whole)


@pytest.mark.parametrize(
    "options",
    [
        {"random_resized_crop": True, "crop": 32, "mirror": True},
        {"resize": 36, "keep_aspect": True, "crop": 32, "pack": True},
        {"crop": 32, "pad": 3, "views": 2},
    ],
)
def test_batches_equal_those_of_upright_files(tmp_path, monkeypatch, options):
    monkeypatch.setattr(parts, "LEAST_BYTES", 0)
    files = photographs()

    def epoch(name, members):
        source = write_files(tmp_path / name, members)
        data = ImageDataModule(train=source, batch_size=2, num_workers=0, seed=0, dtype="uint8", **options)
        return torch.cat([batch["image"] for batch in data.train_dataloader()])

    assert torch.equal(epoch("turned", files), epoch("upright", as_upright_files(files)))


def test_the_setting_has_its_own_pack_and_the_same_fingerprint(tmp_path):
    files = photographs((32, 32))
    source, fingerprints = write_files(tmp_path / "set", files), set()
    for exif, read in ((True, upright), (False, opened), (True, upright)):
        data = ImageDataModule(val=source, exif=exif, pack=True, dtype="uint8")
        images = data.batch("val", range(8))["image"].permute(0, 2, 3, 1)
        assert np.array_equal(images, [read(content) for content in files.values()])
        fingerprints.add(data.opened_datasets()[0].fingerprint())
    assert len(fingerprints) == 1


def test_a_target_is_turned_by_its_own_tag(tmp_path):
    mask = np.arange(32 * 40, dtype=np.uint16).reshape(32, 40)
    photograph = encoded(picture(0, (32, 40)), "JPEG", exif=note(6))
    files = {"tagged/1.png": encoded(mask, exif=note(6)), "upright/1.png": encoded(np.rot90(mask, -1).copy())}
    write_files(tmp_path, files | {"images/1.jpg": photograph, "stored/1.png": encoded(mask)})

    def targets(folder, **options):
        columns = {"depth": f"{tmp_path / folder}/{{stem}}.png"}
        data = ImageDataModule(train=tmp_path / "images", masks=tmp_path / folder, columns=columns, **options)
        batch = data.batch("train", [0])
        return [batch["mask"][0], batch["depth"][0, 0]]

    assert np.array_equal(targets("tagged") + targets("upright"), [np.rot90(mask, -1)] * 4)
    assert np.array_equal(targets("stored", exif=False) + targets("tagged", exif=False), [mask] * 4)
    with pytest.raises(DataError, match="is 40x32 pixels, and its mask 32x40.*exif=False"):
        targets("stored")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("flags", [[], ["--encoded"], ["--encoded", "--resize", "32"]])
def test_a_converted_photograph_is_turned_once(tmp_path, flags):
    files = {f"a/{n}.png": encoded(picture(n, (32, 32)), exif=note(n)) for n in ORIENTATIONS}
    convert.run("convert", [str(write_files(tmp_path / "set", files)), str(tmp_path / "db"), *flags])
    images = LMDBDataModule(val=tmp_path / "db", dtype="uint8").batch("val", range(8))["image"]
    assert np.array_equal(images.permute(0, 2, 3, 1), [upright(content) for content in files.values()])


@pytest.mark.slow
def test_a_checkpoint_from_before_the_setting_keeps_the_stored_pixels(tmp_path):
    options = {"train": str(write_files(tmp_path / "set", photographs((32, 32)))), "batch_size": 2, "num_workers": 0}
    before = ImageDataModule(**options, exif=False)
    (run := quiet_trainer(max_steps=1)).fit(Probe(), before)
    run.save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt")
    del checkpoint["datamodule_hyper_parameters"]["exif"], checkpoint["ImageDataModule"]["settings"]["exif"]
    torch.save(checkpoint, "old.ckpt")
    quiet_trainer(max_steps=2).fit(Probe(), resumed := ImageDataModule(**options), ckpt_path="old.ckpt")
    old, kept, new = (plain(each.batch("train", range(8))) for each in (before, resumed, ImageDataModule(**options)))
    assert old == kept != new


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [True, False])
def test_a_gpu_gets_upright_images(tmp_path, resident):
    files = photographs((32, 32))
    data = ImageDataModule(val=write_files(tmp_path / "set", files), device="cuda", resident=resident, batch_size=4)
    images = torch.cat([batch["image"].cpu() for batch in data.val_dataloader()])
    assert np.array_equal(images.permute(0, 2, 3, 1), [upright(content) for content in files.values()])


@pytest.mark.slow
def test_real_photographs_are_upright_whole_and_in_parts(real_data):
    generator = random.Random(0)
    for orientation in (1, 3, 5, 6, 8):
        content = (real_data / "oriented" / f"Landscape_{orientation}.jpg").read_bytes()
        whole, box = upright(content), random_box((800, 1800), generator)
        assert np.array_equal(decode_image(content), whole) and whole.shape == (1200, 1800, 3)
        assert_same_pixels(parts.decode_part(content, 3, False, lambda _, box=box: box), box, whole)


@pytest.mark.parametrize("flags", [[], ["--encoded"]])
def test_convert_can_keep_the_stored_pixels(tmp_path, flags):
    files = {f"a/{n}.png": encoded(picture(n, (32, 32)), exif=note(n)) for n in ORIENTATIONS}
    convert.run("convert", [str(write_files(tmp_path / "set", files)), str(tmp_path / "db"), "--no-exif", *flags])
    images = LMDBDataModule(val=tmp_path / "db", dtype="uint8").batch("val", range(8))["image"]
    assert np.array_equal(images.permute(0, 2, 3, 1), [picture(n, (32, 32)) for n in ORIENTATIONS])
