"""An LMDB in a layout that Feedline does not know is never misread or called damaged."""

import io
import json
import pickle
import struct

import lmdb
import msgpack
import msgpack_numpy
import numpy as np
import pytest

from feedline import ConfigError, DataError
from feedline.datamodules import ImageDataModule, LMDBDataModule
from support.lmdbs import datum, random_images, write_entries
from support.pictures import encoded, picture

PICTURES = [picture(n, (8, 6)) for n in range(9)]


def images_of(data):
    return data.batch("train", range(len(data.dataset("train"))))["image"].permute(0, 2, 3, 1).numpy()


def as_npy(pixels):
    np.save(file := io.BytesIO(), pixels)
    return file.getvalue()


def each(value_of, key=b"%03d"):
    return {key % n: value_of(pixels) for n, pixels in enumerate(PICTURES)}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("entries", "seems"),
    [
        (
            each(lambda pixels: msgpack.packb([pixels, 1], default=msgpack_numpy.encode)),
            "NumPy arrays from msgpack-numpy",
        ),
        (each(lambda pixels: msgpack.packb({"image": encoded(pixels)})), "msgpack maps"),
        (each(lambda pixels: msgpack.packb([pixels.tobytes(), 1])), "144 bytes that are no image file"),
        (each(lambda pixels: pickle.dumps((pixels, 1))), "numpy"),
        (each(as_npy), "NumPy .npy arrays"),
        (each(lambda pixels: json.dumps({"path": "a"}).encode()), "JSON objects"),
        (each(lambda pixels: b"images/a.png"), "b'images/a.png', which seem to be text"),
        (each(lambda pixels: struct.pack("3i", 8, 6, 3) + pixels.tobytes()), "not a Caffe Datum|a Datum with"),
        (
            each(encoded, b"img_%03d") | each(lambda _: b"3", b"lbl_%03d"),
            "under keys such as b'lbl_000' it holds 1 bytes",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_says_what_it_seems_to_hold(tmp_path, entries, seems, on_error):
    with pytest.raises(DataError, match=f"({seems}).*give read_record") as caught:
        LMDBDataModule(train=write_entries(tmp_path / "db", entries), on_error=on_error).setup()
    assert "Restore" not in str(caught.value) and "damaged" not in str(caught.value)


def test_a_note_among_the_samples_is_not_called_damaged_and_companions_are_no_samples(tmp_path):
    with pytest.raises(DataError, match="key 'count'.* a note and no sample"):
        images_of(LMDBDataModule(train=write_entries(tmp_path / "a", each(encoded) | {b"count": b"9"})))
    pairs = write_entries(tmp_path / "b", each(encoded, b"img-%d") | each(encoded, b"mask-%d"))
    with pytest.raises(DataError, match="suggest images with companions.* read_record"):
        LMDBDataModule(train=pairs).setup()
    chosen = LMDBDataModule(train=pairs, read_record=lambda key, value: {"image": value} if b"img" in key else None)
    assert len(chosen.dataset("train")) == len(each(encoded))
    LMDBDataModule(train=write_entries(tmp_path / "c", each(encoded, b"van-%d") | each(encoded, b"segway-%d"))).setup()


def test_stylegan2_gives_its_largest_size(tmp_path):
    entries = each(encoded, b"128-%05d") | each(lambda pixels: encoded(pixels[:2]), b"64-%05d")
    assert np.array_equal(
        images_of(LMDBDataModule(train=write_entries(tmp_path / "a", entries | {b"length": b"9"}))), PICTURES
    )
    with pytest.raises(DataError, match="9 pictures under StyleGAN2's keys, although its length is '12'"):
        LMDBDataModule(train=write_entries(tmp_path / "b", entries | {b"length": b"12"})).setup()


def from_npy(key, value):
    return (
        None if key == b"count" or key.endswith(b"8") else {"image": np.load(io.BytesIO(value)), "label": np.int32(key)}
    )


@pytest.mark.parametrize("module", [LMDBDataModule, ImageDataModule])
def test_read_record_reads_any_layout(tmp_path, module):
    path = write_entries(tmp_path / "db", each(as_npy) | {b"count": b"9"})
    data = pickle.loads(pickle.dumps(module(train=path, read_record=from_npy)))
    assert np.array_equal(images_of(data), PICTURES[:8]) and data.field("train", "label").tolist() == list(range(8))
    with pytest.raises(DataError, match="read_record raised an error .division by zero.. Check read_record"):
        module(train=path, read_record=lambda key, value: 1 / 0).setup()
    with pytest.raises(ConfigError, match=r"\[H, W, C\] or \[H, W\], but gave uint8 \(3, 8, 6\)"):
        module(train=path, read_record=lambda key, value: {"image": PICTURES[0].transpose(2, 0, 1)}).setup()


def test_named_databases(tmp_path):
    images = random_images(5)
    with lmdb.open(str(tmp_path), max_dbs=2) as environment:
        for name, own in {b"train": images[:3], b"val": images[3:]}.items():
            with environment.begin(environment.open_db(name), write=True) as writer:
                writer.cursor().putmulti((b"%d" % n, datum(image, n)) for n, image in enumerate(own))
    (data := LMDBDataModule(train=tmp_path, database="val")).setup()
    assert np.array_equal(images_of(pickle.loads(pickle.dumps(data))), images[3:].transpose(0, 2, 3, 1))
    with pytest.raises(DataError, match="holds the named databases 'train', 'val'. Choose one"):
        LMDBDataModule(train=tmp_path).setup()
    with pytest.raises(DataError, match="no database 'test'. It has 'train', 'val'"):
        LMDBDataModule(train=tmp_path, database="test").setup()


def test_a_32_bit_database_is_named(tmp_path):
    (tmp_path / "data.mdb").write_bytes(struct.pack("<IHHIII", 0, 0, 8, 0, 0xBEEFC0DE, 1).ljust(8192, b"\0"))
    with pytest.raises(DataError, match="written on a 32-bit system"):
        LMDBDataModule(train=tmp_path).setup()
