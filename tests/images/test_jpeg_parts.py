"""Decoding only a box of a JPEG, and the index that it takes, against the whole decode."""

import io
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from feedline import DataError
from feedline.cli import cache
from feedline.codecs import decode_image
from feedline.codecs.jpeg import parts
from feedline.datamodules import ImageDataModule
from feedline.kernels.resampling import Box
from feedline.storage.cache.row_index import RowIndex
from support import children
from support.jpegs import SAMPLINGS, assert_same_pixels, fuzz, jpeg, mutated, random_box, serve_small_files, specimens
from support.pictures import encoded, picture, tar_bytes, write_files

COUNT = 6
EVALUATION = {"resize": 96, "keep_aspect": True, "crop": 48, "dtype": "uint8", "num_workers": 0}


@pytest.fixture
def small_files(monkeypatch):
    serve_small_files(monkeypatch.setattr)


@pytest.fixture
def walks(monkeypatch):
    """Has an item for each file whose marks were made."""
    made, make = [], parts._make_marks
    monkeypatch.setattr(parts, "_make_marks", lambda *arguments: made.append(1) or make(*arguments))
    return made


@pytest.fixture(scope="module")
def files():
    return {f"{n}.jpg": jpeg(n, (240, 320), SAMPLINGS[n % 5], quality=95) for n in range(COUNT)}


def check_box(content, box, channels=3, bgr=False):
    assert_same_pixels(
        parts.decode_part(content, channels, bgr, lambda _: box), box, decode_image(content, channels, bgr)
    )


def test_a_box_of_every_kind_of_file_has_the_pixels_of_the_whole(small_files):
    generator = random.Random(0)
    for content in specimens():
        size = decode_image(content).shape[:2]
        for channels, bgr in ((3, False), (3, True), (1, False), (None, False)):
            check_box(content, random_box(size, generator), channels, bgr)


@pytest.mark.parametrize("sampling", ["422", "420", "440"])
def test_colour_is_interpolated_alike_at_every_edge_and_width(small_files, sampling):
    for side in (*range(1, 7), *range(15, 22), 33, 34):
        content = jpeg(side, (side, side), sampling, quality=95)
        for line in range(side):
            check_box(content, Box(line, line, 1, 1))


def test_boxes_of_real_photographs_have_the_pixels_of_the_whole(real_data):
    generator, stored, kept = random.Random(0), 0, 0
    for file in sorted(real_data.glob("photos/*.JPEG")):
        content = file.read_bytes()
        whole = decode_image(content)
        marks = parts.decode_part(content, 3, False, lambda _: Box(0, 0, 1, 1)).marks
        box = random_box((whole.shape[0] * 2 // 3, whole.shape[1]), generator)
        assert_same_pixels(parts.decode_part(content, 3, False, lambda _, box=box: box, marks), box, whole)
        stored, kept = stored + len(content), kept + len(marks)
    assert 0 < kept < 0.018 * stored


def test_other_kinds_of_file_are_left_to_the_whole_decode(small_files):
    sound = jpeg(0, (64, 64))
    others = [
        jpeg(0, (64, 64), progressive=True),
        jpeg(0, (64, 64), "411"),
        encoded(Image.fromarray(picture(0, (64, 64))).convert("CMYK"), "JPEG"),
        encoded(picture(0)),
        sound[:-2],
        sound[:-40] + sound[-2:],
        sound[:-2] + bytes(9) + sound[-2:],
    ]
    assert [parts.decode_part(each, 3, False, lambda _: Box(0, 0, 1, 1)) for each in others] == [None] * len(others)


def test_mutated_files_and_marks_give_the_whole_decodes_pixels_or_no_part(small_files):
    served = fuzz(600, seed=0)
    assert served["header"] > 20 and served["codes"] > 20 and served["marks"] == 150


@pytest.mark.slow
@pytest.mark.parametrize("checks_bounds", [0, 1])
def test_a_hundred_thousand_mutated_files(tmp_path, checks_bounds):
    """In a process with a kernel cache of its own, as that does not tell checked code from unchecked."""
    script = (
        "from support.jpegs import fuzz, serve_small_files; serve_small_files();"
        f"served = fuzz(100_000, seed={1 + checks_bounds}); print(served); assert min(served.values()) > 5_000"
    )
    environment = os.environ | {
        "NUMBA_BOUNDSCHECK": str(checks_bounds),
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=900)


def opened(source, cache_dir, **options):
    return ImageDataModule(val=source, cache_dir=cache_dir, **EVALUATION | options)


def check_batches(data, files, rows=range(COUNT)):
    """Twice, as the very first batch is decoded whole."""
    recipe = transforms.Compose([transforms.Resize(96), transforms.CenterCrop(48), transforms.PILToTensor()])
    expected = torch.stack([recipe(Image.open(io.BytesIO(files[f"{row}.jpg"])).convert("RGB")) for row in rows])
    for _ in range(2):
        assert torch.equal(data.batch("val", list(rows))["image"], expected)


@pytest.mark.parametrize("container", ["folder", "tar"])
def test_each_file_is_marked_once_for_all_runs_in_under_two_percent(tmp_path, files, walks, container):
    write_files(tmp_path / "folder", files)
    (tmp_path / "tar").with_suffix(".tar").write_bytes(tar_bytes(files))
    source = tmp_path / {"folder": "folder", "tar": "tar.tar"}[container]
    data = opened(source, tmp_path / "cache")
    data.batch("val", [0, 1])
    assert not walks
    check_batches(data, files)
    check_batches(pickle.loads(pickle.dumps(data)), files)
    check_batches(opened(source, tmp_path / "cache"), files)
    assert len(walks) == COUNT
    kept = sum(file.stat().st_size for file in tmp_path.glob("cache/jpeg-index-*/[pe]*"))
    assert 0 < kept < 0.02 * sum(map(len, files.values()))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_random_crops_and_views_equal_those_of_whole_images(tmp_path, files, walks, interpolation):
    options = {"random_resized_crop": True, "crop": 48, "crop_area": (0.01, 0.3), "views": 2, "dtype": "uint8"}
    options |= {"interpolation": interpolation, "batch_size": 2, "num_workers": 0, "cache_dir": tmp_path / "cache"}
    folder = write_files(tmp_path / "data", files)
    ours, packed = (ImageDataModule(train=folder, pack=pack, **options).train_dataloader() for pack in (False, True))
    for _ in range(3):
        for batch, expected in zip(ours, packed, strict=True):
            assert torch.equal(batch["image"], expected["image"])
    assert walks


def test_a_file_that_changes_after_it_was_marked_is_judged_anew(tmp_path, files):
    folder = write_files(tmp_path / "data", files)
    check_batches(data := opened(folder, tmp_path / "cache"), files)
    other = jpeg(77, (240, 320), SAMPLINGS[1], quality=94).ljust(len(files["1.jpg"]), b"\0")
    assert len(other) == len(files["1.jpg"])
    write_files(folder, {"1.jpg": other, "2.jpg": files["2.jpg"][:-200] + b"\xff\xd9"})
    check_batches(data, files | {"1.jpg": other}, [0, 1])
    with pytest.raises(DataError, match="2.jpg holds a damaged JPEG"):  # although the damage is below the crop
        data.batch("val", [2])


def test_a_damaged_index_changes_no_pixel_and_is_mended(tmp_path, files, walks):
    check_batches(data := opened(write_files(tmp_path / "data", files), tmp_path / "cache"), files)
    generator, expected = random.Random(0), data.batch("val", list(range(COUNT)))["image"]
    for name in ("places", "entries") * 15:
        [file] = tmp_path.glob(f"cache/jpeg-index-*/{name}")
        file.write_bytes(mutated(file.read_bytes(), generator))
        assert torch.equal(data.batch("val", list(range(COUNT)))["image"], expected)
    assert len(walks) > COUNT + 10
    walks.clear()
    check_batches(data, files)
    assert not walks


@pytest.mark.parametrize("fault", ["no folder", "full disk"])
def test_a_cache_that_cannot_be_written_changes_no_pixel(tmp_path, files, walks, fault):
    data = opened(write_files(tmp_path / "data", files), tmp_path / "cache")
    check_batches(data, files, [0])
    [index] = tmp_path.glob("cache/jpeg-index-*")
    if fault == "no folder":
        (tmp_path / "cache").rename(tmp_path / "gone")
        (tmp_path / "cache").touch()
    elif os.path.exists("/dev/full"):
        (index / "entries").unlink()
        (index / "entries").symlink_to("/dev/full")
    else:
        pytest.skip("this system has no /dev/full")
    check_batches(data, files)
    assert len(walks) == 1 + 2 * COUNT


def test_the_cache_command_lists_and_removes_an_index_and_a_new_state_replaces_it(tmp_path, capsys):
    for state in ("old", "new"):
        RowIndex("jpeg-index-1", ["my photographs"], state, tmp_path).save({3: state.encode()})
    assert RowIndex("jpeg-index-1", ["my photographs"], "new", tmp_path).load([2, 3, 4]) == {3: b"new"}
    cache.run("cache", ["--cache_dir", str(tmp_path)])
    assert capsys.readouterr().out.count("'my photographs'") == 1
    cache.run("cache", ["remove", "jpeg-index", "--cache_dir", str(tmp_path)])
    assert not list(tmp_path.glob("jpeg-index-*"))


def entry_of(row):
    return np.random.default_rng(row).bytes(1 + row % 500)


def save_rows(index, rows):
    for row in rows:
        index.save({row: entry_of(row), row + 1: entry_of(row + 1)})
    yield


@pytest.mark.slow
def test_processes_fill_one_index_at_once(tmp_path):
    index = RowIndex("jpeg-index-1", ["source"], None, tmp_path)
    writers = [children.start(save_rows, index, range(first, 3000, 6)) for first in (0, 2, 4)]
    for process, _ in writers:
        process.join(60)
    assert index.load(range(3000)) == {row: entry_of(row) for row in range(3000)}
