"""Containers that other people's programs wrote, against what their own readers give."""

import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image

from feedline import DataError
from feedline.datamodules import ImageDataModule

ROLES = {"train": "train", "validation": "val", "test": "test"}


@pytest.fixture
def root(real_data):
    return real_data / "containers"


def digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def samples(source, split="train", **options):
    """Each sample's keys, and its stored file, which must decode as in Pillow."""
    data = ImageDataModule(**{split: source}, dtype="uint8", resize=24, **options)
    batch = data.batch(split, range(len(data.dataset(split))))
    for index in range(len(batch["index"])):
        content = bytes(data.dataset(split).dataset.records.read("image", index))
        expected = Image.open(io.BytesIO(content)).convert("RGB").resize((24, 24), Image.Resampling.BILINEAR)
        assert np.array_equal(batch["image"][index].expand(3, -1, -1).permute(1, 2, 0), expected)
        yield {key: values[index] for key, values in batch.items()} | {"sha": digest(content)}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        *((name, "hf_cifar") for name in ("hf_parquet_cifar", "hf_arrow_cifar", "hf_cache")),
        *((name, name) for name in ("hf_parquet_cifar_v3", "imagefolder_classes", "imagefolder_metadata")),
        *((f"zip/{name}.zip", "imagefolder_classes") for name in ("stored", "deflated", "zip64", "streamed")),
    ],
)
def test_folders_zips_and_tables_equal_what_datasets_reads(root, source, expected):
    stored = np.load(root / f"expected/{expected}.npz")
    splits = [key.removesuffix(".image") for key in stored if key.endswith(".image")]
    data = ImageDataModule(**{ROLES[split]: root / source for split in splits}, dtype="uint8")
    for split in splits:
        batch = data.batch(ROLES[split], range(len(data.dataset(ROLES[split]))))
        assert np.array_equal(batch["image"].permute(0, 2, 3, 1), stored[f"{split}.image"])
        are_hidden = (stored[f"{split}.label"] == -1).all()
        assert "label" not in batch if are_hidden else np.array_equal(batch["label"], stored[f"{split}.label"])
    if source == "imagefolder_metadata":
        assert batch["text"][0] == 'a small, "blurry" truck' and batch["name"][0] == "images/007.png"
    else:
        assert data.classes == stored["names"].tolist()


def check_shards(found, expected):
    assert [(each["name"], each["sha"], each.get("label"), each.get("text")) for each in found] == [
        (each["key"].removeprefix("./"), each["sha"].get("png") or each["sha"]["jpg"], each.get("cls"), each.get("txt"))
        for each in expected
    ]


@pytest.mark.parametrize(
    ("folder", "source", "split", "shards"),
    [
        ("wds_cifar", "", "train", "-train-"),
        ("wds_cifar", "", "val", "-validation-"),
        ("wds_cifar", "cifar10-train-{0000..0002}.tar", "test", "-train-"),
        ("img2dataset", "", "train", ".tar"),
        ("wds_upstream", "sample.tgz", "train", "sample.tgz"),
        *(("tar_variants", name, "train", name) for name in ("pax.tar", "ustar.tar", "gnu.tar.gz")),
    ],
)
def test_shards_equal_what_webdataset_reads(root, folder, source, split, shards):
    expected = json.loads((root / f"expected/{folder}.json").read_text(encoding="utf-8"))
    check_shards(
        samples(root / folder / source, split),
        [each for name in sorted(expected) if shards in name for each in expected[name]],
    )


def test_tars_that_webdataset_misreads(root):
    expected = json.loads((root / "expected/tar_variants.json").read_text(encoding="utf-8"))
    check_shards(samples(root / "tar_variants/gnu.tar"), expected["gnu.tar"])
    check_shards(samples(root / "tar_variants/dot_slash.tar"), expected["dot_slash.tar"][1:])
    assert [each["sha"] for each in samples(root / "tar_variants/links.tar")] == [
        expected["links.tar"][0]["sha"]["png"]
    ] * 3
    grey = samples(root / "tar_variants/gnu.tar", columns={"image": "gray.png"})
    assert [each["sha"] for each in grey] == [each["sha"]["gray.png"] for each in expected["gnu.tar"]]
    with pytest.raises(DataError, match="not_adjacent.tar, the members of the sample .* are scattered"):
        next(samples(root / "tar_variants/not_adjacent.tar"))


def test_imagenets_tar_of_tars(root):
    expected = json.loads((root / "expected/imagenet_layout.json").read_text())
    assert [(each["name"], each["label"], each["sha"]) for each in samples(root / "imagenet_layout")] == [
        (each["name"], each["label"], each["sha"]) for each in expected
    ]


@pytest.mark.parametrize(
    "source", ["wds_upstream/compressed.tar", "wds_upstream/mpdata.tar", "wds_fsdd", "audiofolder", "hf_parquet_fsdd"]
)
def test_sets_of_other_things_are_refused(root, source):
    with pytest.raises(DataError, match="holds no image"):
        ImageDataModule(train=root / source).setup()
