"""Finding images and their labels in each container, and naming what is wrong with it."""

import gzip
import io
import json
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image
from torchvision.datasets import ImageFolder

from feedline import ConfigError, DataError
from feedline.datamodules import LMDBDataModule, SequenceDataModule
from feedline.storage.containers import archives, tar_archive
from feedline.testing import plain
from support.image_sets import PNG, module, named_labels, whole
from support.pictures import (
    KINDS,
    encoded,
    picture,
    shard_members,
    table_bytes,
    tar_bytes,
    write_files,
    write_kind,
    zip_bytes,
)
from support.sources import write_clip


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_every_container_gives_the_same_batches_with_and_without_a_pack(kind, tmp_path):
    source = write_kind(kind, tmp_path / "set")
    before = sorted(tmp_path.rglob("*"))
    expected = np.stack([Image.fromarray(picture(n)).resize((12, 12), Image.Resampling.BILINEAR) for n in range(15)])
    batch = whole(source)
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), expected) and batch["label"].tolist() == sorted(
        [0, 1, 2] * 5
    )
    options = {"random_resized_crop": True, "mirror": True, "batch_size": 4, "dtype": "float32", "std": 9}
    assert plain(list(module(source, pack=True, **options).train_dataloader())) == plain(
        list(module(source, **options).train_dataloader())
    )
    assert sorted(tmp_path.rglob("*")) == before


def test_class_folders_are_in_the_order_of_imagefolder_and_stray_files_are_passed_over(tmp_path):
    names = [
        "b/z.png",
        "b/a/10.PNG",
        "b/a/9.jpeg",
        "b/a-b/0.png",
        "b/a/b/0.png",
        "a b/é.png",
        "10/0.bmp",
        "9/0.png",
        "B/0.png",
    ]
    write_files(tmp_path, dict.fromkeys(names, PNG))
    theirs = ImageFolder(tmp_path)
    write_files(
        tmp_path, dict.fromkeys(["b/._z.png", ".git/x/0.png", "__MACOSX/b/z.png", "b/notes.txt", "Thumbs.db"], b"?")
    )
    assert named_labels(tmp_path) == [(os.path.relpath(path, tmp_path), label) for path, label in theirs.samples]
    assert module(tmp_path).classes == theirs.classes


def test_files_decode_as_in_pillow_whatever_their_names_say(tmp_path):
    image = Image.fromarray(picture(1, (12, 12)))
    (exif := Image.Exif())[0x0112] = 6
    files = [
        encoded(image.convert("L"), "JPEG"),
        encoded(image.convert("CMYK"), "JPEG"),
        encoded(image.quantize(9)),
        encoded(image, "WEBP"),
    ]
    files += [encoded(image, "JPEG", exif=exif), encoded(image.convert("RGBA"))]
    write_files(tmp_path, {f"{number}.JPEG": content for number, content in enumerate(files)})
    batch = whole(tmp_path, exif=False)
    assert "label" not in batch
    assert np.array_equal(
        batch["image"].permute(0, 2, 3, 1), [Image.open(tmp_path / name).convert("RGB") for name in batch["name"]]
    )
    write_files(tmp_path, {"deep.png": encoded(np.full((12, 12), 999, np.uint16))})
    with pytest.raises(DataError, match="deep.png holds floats or more than 8 bits"):
        whole(tmp_path)


def test_a_shards_columns(tmp_path):
    fields = {"jpg": PNG, "seg.png": encoded(picture(0)[..., 0]), "pyd": b"never opened"}
    members = {
        f"{n}.{name}": each
        for n in range(2)
        for name, each in (fields | {"json": json.dumps({"a": {"b": n}, "c": f"é{n}", "d": 0.5})}).items()
    }
    source = write_files(tmp_path, {"0.tar": tar_bytes(members)})
    assert list(whole(source)) == ["index", "image", "name"]
    batch = whole(source, columns={"label": ["json.a.b", "json.d"], "text": "json.c", "mask": "seg.png"})
    assert (batch["label"].tolist(), batch["text"], batch["mask"].shape) == (
        [[0, 0.5], [1, 0.5]],
        ["é0", "é1"],
        (2, 12, 12),
    )
    for columns, message in [
        ({"label": "pyd"}, "a pickle"),
        ({"text": "caption"}, "names 'caption'"),
        ({"label": "json.x"}, "no sample"),
    ]:
        with pytest.raises(DataError, match=message):
            whole(source, columns=columns)


SHARD = tar_bytes(shard_members(range(4)))
SECOND_HEADER = tarfile.TarFile(fileobj=io.BytesIO(SHARD)).getmembers()[4].offset


def linked(kind, target):
    (header := tarfile.TarInfo("0.png")).type, header.linkname = kind, target
    return header.tobuf() + tar_bytes({"0.cls": "1"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar", SHARD[:1000], "cut within its member 00.png"),
        ("a.tar", SHARD[:SECOND_HEADER], "cut after"),
        ("a.tar", SHARD[:SECOND_HEADER] + b"x" + SHARD[SECOND_HEADER + 1 :], "damaged header"),
        ("a.tar", SHARD + SHARD, "a second archive"),
        ("a.tar", b"", "no tar"),
        ("a.tgz", gzip.compress(SHARD)[:-30], "cut or damaged"),
        ("a.tar", tar_bytes({"0.png": PNG, "1.png": PNG, "0.cls": "1", "1.cls": "1"}), "'0' are scattered"),
        ("a.tar", tar_bytes({"0.png": PNG, "0.cls": "1", "1.png": PNG}), "'1' has no label"),
        ("a.tar", tar_bytes({"0.png": PNG, "0.cls": "1", "1.cls": "1"}), "'1' has no image"),
        ("a.tar", tar_bytes({"0.png": PNG, "0.jpg": PNG, "0.cls": "1"}), "'png', 'jpg' could each be the image"),
        ("a.tar", tar_bytes({"0.pyd": pickle.dumps(picture(0)), "0.cls": "1"}), "Pickles are never opened"),
        ("a.tar", tar_bytes({"../0.png": PNG}), "would lie outside it"),
        ("a.tar", linked(tarfile.SYMTYPE, "/etc/hostname"), "a link to no file in the archive"),
        ("a.zip", zip_bytes({"a/../../0.png": PNG}), "would lie outside it"),
        ("a.zip", zip_bytes({"0.png": PNG})[:-9], "cut, damaged or no zip"),
        ("a.zip", zip_bytes({"0.png": PNG}, zipfile.ZIP_STORED).replace(PNG[50:60], bytes(10)), "a damaged member"),
        ("a.parquet", table_bytes({"image": [PNG]})[:-9], "a damaged table"),
        ("a.arrow", table_bytes({"image": [PNG] * 9}, "arrow")[:-8], "it is cut"),
        ("a.parquet", table_bytes({"left": [PNG], "right": [PNG]}), "'left', 'right' could each be the image"),
        ("a.parquet", table_bytes({"image": [{"bytes": None, "path": "../x.png"}]}), "lies outside"),
        ("data/train-00000-of-00002.parquet", table_bytes({"image": [PNG]}), "has 1 of the 2 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_container_is_named(tmp_path, name, content, message):
    write_files(tmp_path, {name: content})
    with pytest.raises(DataError, match=message) as caught:
        whole(tmp_path / name.partition("data/")[0])
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pipe:touch ran", "would run a command"),
        ("a-{0..1}.tar", "no file at .*a-1.tar"),
        ("b-*.tar", "No file matches"),
        ("a-{0..9999999999}.tar", "limit of 1,000,000"),
        (["a-0.tar"] * 2, "more than once"),
    ],
)
def test_a_bad_pattern_is_named(source, message):
    Path("a-0.tar").write_bytes(SHARD)
    with pytest.raises((ConfigError, DataError), match=message):
        whole(source)
    assert not Path("ran").exists()


def test_limits(tmp_path, monkeypatch):
    source = write_files(tmp_path, {"a.tar": SHARD, "b.tgz": gzip.compress(SHARD)})
    monkeypatch.setattr(tar_archive, "MOST_UNPACKED_BYTES", 5000)
    with pytest.raises(DataError, match="unpacks to more than 5,000 bytes"):
        whole(source / "b.tgz", cache_dir=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*.draft"))
    monkeypatch.setattr(archives, "MOST_MEMBERS", 5)
    with pytest.raises(DataError, match="more members than the limit of 5"):
        whole(source / "a.tar")


def test_a_hub_cache_and_its_dataset_card(tmp_path):
    card = "---\nconfigs:\n- config_name: small\n  default: true\n  data_files:\n"
    card += "  - {split: train, path: small/x*}\n  - {split: hard, path: [small/y*]}\n- config_name: large\n---\n"
    files = {
        name: table_bytes({"image": [PNG] * rows})
        for name, rows in {"small/x.parquet": 1, "small/y.parquet": 2, "large/train.parquet": 3}.items()
    }
    write_files(tmp_path, {"refs/main": "abc", "snapshots/old/train.parquet": b""})
    for number, (name, content) in enumerate((files | {"README.md": card, "teaser.png": PNG}).items()):
        (link := tmp_path / "snapshots/abc" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(write_files(tmp_path / "blobs", {str(number): content}) / str(number))
    assert whole(tmp_path)["name"] == ["x/0"] and whole(tmp_path, splits={"train": "hard"})["name"] == ["y/0", "y/1"]


def test_imagenets_validation_tar_takes_its_labels_from_the_development_kit(tmp_path):
    kinds = [("ILSVRC2012_ID", object), ("WNID", object), ("num_children", object)]
    scipy.io.savemat("meta.mat", {"synsets": np.array([(1, "n07", 0), (2, "n03", 0), (3, "n01", 2)], kinds)})
    kit = {"meta.mat": Path("meta.mat").read_bytes(), "ILSVRC2012_validation_ground_truth.txt": "1\n2\n2\n"}
    write_files(
        tmp_path,
        {
            "ILSVRC2012_img_train.tar": tar_bytes(
                {f"{name}.tar": tar_bytes({f"{name}_1.JPEG": PNG}) for name in ("n07", "n03")}
            ),
            "ILSVRC2012_img_val.tar": tar_bytes({f"ILSVRC2012_val_{n:08}.JPEG": PNG for n in (3, 1, 2)}),
            "ILSVRC2012_devkit_t12.tar.gz": tar_bytes(
                {f"ILSVRC2012_devkit_t12/data/{name}": each for name, each in kit.items()}, "w:gz"
            ),
        },
    )
    assert named_labels(tmp_path) == [("n07_1.JPEG", 1), ("n03_1.JPEG", 0)]
    assert whole(tmp_path, "val", val=tmp_path)["label"].tolist() == [1, 0, 0]


def test_archives_serve_other_sources_too(tmp_path):
    clips = {f"corpus/{n}.wav": write_clip(tmp_path / f"corpus/{n}.wav", n).read_bytes() for n in range(3)}
    write_files(
        tmp_path, {"a.zip": zip_bytes(clips), "a.tar": tar_bytes({f"./{name}": each for name, each in clips.items()})}
    )
    first, *others = (
        plain(SequenceDataModule(train=tmp_path / each / "corpus").batch("train", range(3)))
        for each in ("", "a.zip", "a.tar")
    )
    assert others == [first] * 2
    with pytest.raises(DataError, match="Use ImageDataModule"):
        LMDBDataModule(train=tmp_path / "a.zip").setup()
