import hashlib
import json
import os
import pickle
import shutil
import struct

import numpy as np
import pytest
from torchvision import datasets

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import CIFAR10DataModule, LMDBDataModule
from support.lmdbs import datum, image_file, pillow_pixels, random_images, read_entries

IMAGES = random_images(5)
NAMES = ["cat/a.png", "cat/b c.PNG", "cat/more/d.bmp", "dög: 1/e.png", "dög: 1/f.png"]


@pytest.fixture
def source(tmp_path):
    files = {name: image_file(image, name[-3:]) for name, image in zip(NAMES, IMAGES, strict=True)}
    for name, content in (files | {"cat/._a.png": b"metadata", ".cache/x.png": b""}).items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(content)
    return tmp_path / "source"


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_class_folders_become_the_bytes_of_caffe_datums(source, tmp_path):
    assert convert(source, tmp_path / "new/db") == 0
    entries = read_entries(tmp_path / "new/db")
    assert list(entries) == [f"{number:08d}-{name}".encode() for number, name in enumerate(NAMES)]
    assert list(entries.values()) == [datum(image, label) for image, label in zip(IMAGES, [0, 0, 0, 1, 1], strict=True)]
    listing = json.loads((tmp_path / "new/db/classes.json").read_text())
    assert listing == {"version": 1, "classes": ["cat", "dög: 1"]}
    assert np.array_equal(LMDBDataModule(test=tmp_path / "new/db").batch("test", range(5))["image"], IMAGES)


@pytest.mark.parametrize("encoded", [[], ["--encoded"]])
def test_options(source, tmp_path, encoded):
    convert(source, tmp_path / "shuffled", "--shuffle", *encoded)
    convert(source, tmp_path / "gray", "--gray", *encoded)
    convert(source, tmp_path / "small", "--resize", 4, 5, *encoded)
    modules = [LMDBDataModule(test=tmp_path / name) for name in ("shuffled", "gray", "small")]
    shuffled, gray, small = (data.batch("test", range(5)) for data in modules)
    order = [[np.array_equal(image, each) for each in IMAGES].index(True) for image in shuffled["image"]]
    assert sorted(order) == [0, 1, 2, 3, 4] != order and shuffled["label"].tolist() == [n // 3 for n in order]
    assert np.array_equal(gray["image"][0], pillow_pixels(source / NAMES[0], "L"))
    assert small["image"].shape == (5, 3, 4, 5)


def test_bgr_output_makes_readers_ask_for_the_order(source, tmp_path):
    convert(source, tmp_path / "db", "--bgr")
    with pytest.raises(ConfigError, match="store BGR"):
        LMDBDataModule(test=tmp_path / "db").setup()
    as_stored = LMDBDataModule(test=tmp_path / "db", stored_order="rgb").batch("test", range(5))
    assert np.array_equal(as_stored["image"], IMAGES[:, ::-1])


def test_a_validation_folder_that_lacks_a_class_keeps_the_training_labels(source, tmp_path):
    convert(source, tmp_path / "train")
    shutil.rmtree(source / "cat")
    convert(source, tmp_path / "shifted")
    convert(source, tmp_path / "val", "--classes", tmp_path / "train")
    with pytest.raises(DataError, match="--classes"):
        LMDBDataModule(train=tmp_path / "train", val=tmp_path / "shifted").setup("validate")
    data = LMDBDataModule(train=tmp_path / "train", val=tmp_path / "val")
    assert data.preview(data.batch("val", [0, 1]))["image"].caption == "dög: 1, dög: 1"


def test_nothing_is_overwritten_or_left_half_written(source, tmp_path, capsys):
    convert(source, tmp_path / "db")
    before = read_entries(tmp_path / "db")
    assert convert(source, tmp_path / "db", "--gray") == 1
    assert "already exists" in capsys.readouterr().err and read_entries(tmp_path / "db") == before
    assert convert(source, source / "db") == 1 and "lies inside" in capsys.readouterr().err
    (source / NAMES[-1]).write_bytes(image_file(IMAGES[0])[:90])
    assert convert(source, tmp_path / "second") == 1 and "f.png" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["db", "source"]


def test_sources_that_are_no_class_folders(source, tmp_path, capsys):
    for arguments, message in [
        ([tmp_path / "absent"], "No such file"),
        ([source / "dög: 1"], "holds no folders"),
        ([source, "--dataset", "mnist"], "--download"),
    ]:
        assert convert(arguments[0], tmp_path / "db", *arguments[1:]) == 1
        assert message in capsys.readouterr().err


def test_mnist_through_torchvision(tmp_path):
    digits = random_images(3, (1, 28, 28))
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for split, count in (("train", 3), ("t10k", 2)):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 28, 28) + digits[:count].tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + bytes([7, 0, 9][:count]))
    assert convert(tmp_path, tmp_path / "out", "--dataset", "mnist") == 0
    assert list(read_entries(tmp_path / "out/mnist_train_lmdb").values()) == list(map(datum, digits, [7, 0, 9]))
    assert list(read_entries(tmp_path / "out/mnist_test_lmdb")) == [b"00000000", b"00000001"]


def test_cifar10_through_torchvision(tmp_path, monkeypatch, capsys):
    images = random_images(4, (3, 32, 32))
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    content = pickle.dumps({"data": images.reshape(4, -1), "labels": [3, 1, 4, 1], "label_names": list("abcdefghij")})
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"]:
        (folder / name).write_bytes(content)
    assert convert(tmp_path, tmp_path / "out", "--dataset", "cifar10") == 1  # unknown pickles are not opened

    checksum = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [["data_batch_1", checksum]])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["test_batch", checksum]])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", checksum)
    assert convert(tmp_path, tmp_path / "out", "--dataset", "cifar10") == 0
    batch = CIFAR10DataModule(root=tmp_path / "out", dtype="uint8").batch("test", range(4))
    assert np.array_equal(batch["image"], images) and batch["label"].tolist() == [3, 1, 4, 1]


def test_damaged_files_can_be_left_out(source, tmp_path, capsys):
    (source / NAMES[1]).write_bytes(b"\x89PNG")
    assert convert(source, tmp_path / "db", "--skip-damaged") == 0 and "b c.PNG" in capsys.readouterr().out
    assert list(read_entries(tmp_path / "db").values()) == [datum(IMAGES[n], n // 3) for n in (0, 2, 3, 4)]
