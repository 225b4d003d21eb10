import pickle
import zlib
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import DataError
from feedline.codecs.caffe import parse_datum
from feedline.datamodules import LMDBDataModule
from support.lmdbs import (
    bytes_field,
    datum,
    datum_fields,
    image_file,
    number_field,
    pillow_pixels,
    random_images,
    write_datums,
    write_entries,
)

IMAGES = random_images(12)
FILES = [image_file(image) for image in IMAGES]


def everything(path, **options):
    (batch,) = LMDBDataModule(test=path, batch_size=1000, **options).test_dataloader()
    return batch


@given(st.data(), st.integers(-(2**31), 2**31 - 1), st.booleans())
def test_datum_fields_may_come_in_any_order_among_unknown_ones(data, label, floats):
    image = IMAGES[0] / np.float32(3) if floats else IMAGES[0]
    fields = [*datum_fields(image, label), bytes_field(9, b"a fork's field"), number_field(12, 5)]
    pixels, parsed = parse_datum(memoryview(b"".join(data.draw(st.permutations(fields)))))
    assert parsed == label and np.array_equal(pixels, image)


def test_pixels_that_repeat_the_records_own_header():
    header = datum(np.zeros((1, 1, 24), np.uint8))[:8]
    image = np.frombuffer(header * 2 + b"the rest", np.uint8).reshape(1, 1, 24)
    assert np.array_equal(parse_datum(memoryview(datum(image)))[0], image)


def test_packed_floats_and_feature_vectors(tmp_path):
    features = np.linspace(-1, 1, 4096, dtype=np.float32).reshape(-1, 1, 1)
    value = b"".join(datum_fields(features)[:3]) + bytes_field(6, features.tobytes())
    batch = everything(write_entries(tmp_path / "db", {b"a": value}))
    assert list(batch) == ["index", "image"] and np.array_equal(batch["image"][0], features)


@pytest.mark.parametrize("key", [b"%05d", b"%08d", b"%08d_n01/some name.JPEG", b"%c\x00"])
def test_keys_come_from_the_database(tmp_path, key):
    path = write_entries(tmp_path / "db", {key % (3 * n + 1): datum(image, n - 2) for n, image in enumerate(IMAGES)})
    batch = everything(path, stored_order="rgb")
    assert np.array_equal(batch["image"], IMAGES) and batch["label"].tolist() == list(range(-2, 10))


@pytest.mark.parametrize("count", [3, 300])
def test_raw_float_and_encoded_records_mix_and_agree_on_colour(tmp_path, count):
    images = random_images(count)
    stored = [image[::-1] for image in images]
    stored[1:3] = [image_file(images[1]), stored[2].astype(np.float32)]
    assert np.array_equal(everything(write_datums(tmp_path / "db", stored), stored_order="bgr")["image"], images)


def test_labels_that_the_probe_misses_are_never_dropped_silently(tmp_path):
    path = write_datums(tmp_path / "db", random_images(300), [None, 5] + [None] * 298)
    with pytest.raises(DataError, match="record 1 .*labelled=True"):
        everything(path)
    assert everything(path, labelled=True)["label"][:3].tolist() == [0, 5, 0]
    assert "label" not in everything(path, labelled=False)


def test_colour_that_the_probe_misses_is_never_dropped_silently(tmp_path):
    files = [image_file(IMAGES[0][:1])] * 300
    files[1] = FILES[1]
    path = write_datums(tmp_path / "db", files)
    with pytest.raises(DataError, match="record 1 .*channels=3"):
        everything(path)
    assert np.array_equal(everything(path, channels=3)["image"][:2], [IMAGES[0][[0, 0, 0]], IMAGES[1]])
    assert np.array_equal(everything(path, channels=1)["image"][1], pillow_pixels(FILES[1], "L"))


def test_splits_must_agree_on_channels(tmp_path):
    colour, grey = write_datums(tmp_path / "a", FILES), write_datums(tmp_path / "b", [image_file(IMAGES[0][:1])])
    for stage in ("fit", "validate"):
        with pytest.raises(DataError, match="channel.*set channels=3"):
            LMDBDataModule(train=colour, val=grey, mean="compute").setup(stage)
    assert LMDBDataModule(train=colour, val=grey, channels=3).batch("val", [0])["image"].shape == (1, 3, 8, 8)


def test_bare_images_of_every_kind_decode_as_in_pillow(tmp_path):
    kinds = [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "1")]
    kinds += [("WEBP", "RGB"), ("BMP", "RGB"), ("GIF", "P"), ("TIFF", "RGB"), ("PPM", "RGB")]
    files = [image_file(IMAGES[0], *kind) for kind in kinds] + [image_file(IMAGES[0], "JPEG", progressive=True)]
    files.append(files[0][:-2] + bytes(20) + files[0][-2:])  # "extraneous bytes", which lose no pixel
    path = write_entries(tmp_path / "db", {b"%040x" % number: file for number, file in enumerate(files)})
    expected = np.stack([pillow_pixels(file) for file in files])
    assert list(everything(path)) == ["index", "image"]
    assert np.array_equal(everything(path)["image"], expected)
    with pytest.raises(DataError, match="no labels"):
        everything(path, labelled=True)
    assert np.array_equal(everything(path, stored_order="bgr", output_order="bgr")["image"], expected[:, ::-1])


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("writer", [2, 3, 4, 5, "msgpack", "old msgpack"])
def test_folder2lmdb_single_file(tmp_path, writer, listed):
    def dump(value):
        if isinstance(writer, int):
            return pickle.dumps(value, writer)
        return msgpack.packb(value, use_bin_type=writer == "msgpack")

    entries = {
        b"%d" % n: dump(({"data": file} if writer == "old msgpack" else file, n)) for n, file in enumerate(FILES)
    }
    entries |= {b"__len__": dump(12)} | ({b"__keys__": dump(list(entries))} if listed else {})
    batch = everything(write_entries(tmp_path / "train.lmdb", entries, subdir=False))
    assert np.array_equal(batch["image"], IMAGES) and batch["label"].tolist() == list(range(12))


def test_text_recognition(tmp_path):
    words = ["naïve", "", "007", "漢字"]
    entries = {b"image-%09d" % number: file for number, file in enumerate(FILES[:4], start=1)}
    entries |= {b"label-%09d" % number: word.encode() for number, word in enumerate(words, start=1)}
    batch = everything(write_entries(tmp_path / "db", entries | {b"num-samples": b"4\r\n"}))
    assert batch["label"] == words and np.array_equal(batch["image"], IMAGES[:4])
    with pytest.raises(DataError, match="4 'image-' keys, although its num-samples is '5'"):
        everything(write_entries(tmp_path / "short", entries | {b"num-samples": b"5"}))


def test_a_pickle_cannot_run_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name, entries in {
        "value": {b"0": pickle.dumps((Toucher(), 0))},
        "keys": {b"0": pickle.dumps((FILES[0], 0)), b"__keys__": pickle.dumps(Toucher())},
    }.items():
        with pytest.raises(DataError, match="names pathlib"):
            everything(write_entries(tmp_path / name, entries))
    assert not (tmp_path / "ran").exists()


def huge_jpeg():
    file = image_file(IMAGES[0], "JPEG")
    size = file.index(b"\xff\xc0") + 5
    return file[:size] + b"\xf0\x00\xf0\x00" + file[size + 4 :]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({b"0": bytes_field(1, number_field(1, 3))}, "Caffe2 TensorProtos"),
        ({b"0": bytes_field(1, datum(FILES[0])) + number_field(2, 0)}, "AnnotatedDatums, whose boxes"),
        ({b"0": zlib.compress(pickle.dumps(1))}, "zlib-compressed"),
        ({b"0": b'{"a": 1}'}, "JSON"),
        ({b"0": b"hello"}, "unknown kind, starting with b'hello'"),
        ({b"0": b""}, "unknown kind"),
        ({b"0": pickle.dumps((IMAGES[0], 1))}, "names numpy"),
        ({b"0": pickle.dumps((FILES[0], "cat"))}, "a pair of bytes and str"),
        (
            {b"0": pickle.dumps((FILES[0], 0)), b"__keys__": pickle.dumps({"train": [b"0"]})},
            "__keys__ entry that is a dict",
        ),
        ({b"0": datum(huge_jpeg())}, "above the limit"),
        ({}, "holds no records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_by_name(tmp_path, entries, message):
    with pytest.raises(DataError, match=f"{tmp_path}.*{message}"):
        everything(write_entries(tmp_path / "db", entries))
