"""Finding images, their labels and their splits, and naming what is wrong with them."""

import gzip
import io
import json
import logging
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from feedline import ConfigError, DataError, StorageError
from feedline.datamodules import ImageDataModule, LMDBDataModule, SequenceDataModule
from feedline.storage.containers import archives, tar_archive
from feedline.storage.containers.folder import Folder
from feedline.testing import plain
from support.lmdbs import random_images, write_datums
from support.pictures import (
    KINDS,
    class_files,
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

PNG = encoded(picture(0))


def module(source, **options):
    return ImageDataModule(**{"train": source, "resize": 12, "dtype": "uint8"} | options)


def whole(source, split="train", **options):
    data = module(source, **options)
    return data.batch(split, range(len(data.dataset(split))))


def named_labels(source, split="train", **options):
    batch = whole(source, split, **options)
    return list(zip(batch["name"], batch["label"].tolist(), strict=True))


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


def test_classes_keep_the_training_sets_numbers_and_differences_are_named(tmp_path):
    write_files(
        tmp_path,
        dict.fromkeys(
            ["train/cat/0.png", "train/dog/0.png", "train/owl/0.png", "val/owl/0.png", "test/Cat/0.png"], PNG
        ),
    )
    with pytest.warns(UserWarning, match="val lacks the classes 'cat', 'dog'"):
        assert named_labels(tmp_path, "val", val=tmp_path) == [("owl/0.png", 2)]
    with pytest.raises(DataError, match="test has the classes 'Cat', which the training set lacks"):
        module(tmp_path, test=tmp_path).setup()
    assert whole(tmp_path, classes=["owl", "cat", "dog"])["label"].tolist() == [1, 2, 0]


def test_a_list_and_a_glob_make_one_split(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a/dog/0.png", "a/owl/0.png", "b/cat/1.png", "b/owl/1.jpg"], PNG))
    assert named_labels([tmp_path / "a", tmp_path / "b"]) == [
        ("dog/0.png", 1),
        ("owl/0.png", 2),
        ("cat/1.png", 0),
        ("owl/1.jpg", 2),
    ]
    assert named_labels(f"{tmp_path}/a/*/*.png") == named_labels(tmp_path / "a")
    databases = [write_datums(tmp_path / f"{n}_lmdb", random_images(2), [n, n]) for n in (4, 5)]
    assert whole(databases)["label"].tolist() == [4, 4, 5, 5] and whole(databases[0])["name"] == [
        "00000000",
        "00000001",
    ]


@pytest.mark.parametrize("packed", [None, zip_bytes, tar_bytes])
def test_named_splits(tmp_path, packed):
    files = {f"set/{split}/{name}/{split}.png": PNG for split in ("Training", "valid", "hard") for name in "ab"}
    name = f"set.{packed.__name__[:3]}" if packed else ""
    source = write_files(tmp_path, {name: packed(files)} if packed else files) / name
    sources = {"val": source, "test": {"x": source}}
    for split, stored in {"train": "Training", "val": "valid", "test/x": "hard"}.items():
        assert whole(source, split, **sources, splits={"test/x": "hard"})["name"] == [
            f"a/{stored}.png",
            f"b/{stored}.png",
        ]
    with pytest.raises(
        DataError, match=r"no 'test' split. It has 'Training', 'hard', 'valid': choose one with splits=\{'test'"
    ):
        module(source, **sources).setup()
    assert whole(source / "set/hard")["name"] == ["a/hard.png", "b/hard.png"]
    with pytest.raises(ConfigError, match="holds no named splits"):
        module(source / "set/hard", splits={"train": "test"}).setup()


def test_a_class_called_train_is_no_split(tmp_path):
    assert module(write_files(tmp_path, dict.fromkeys(["bus/0.png", "train/0.png"], PNG))).classes == ["bus", "train"]


TABLE = 'file_name,label,caption\nb.png,dog,"it says ""hi"", twice\nover"\na.png,cat,Größe; 2\n'
SAME_TABLE = {
    "CRLF and a BOM": ("\ufeff" + TABLE.replace("\n", "\r\n")).encode(),
    "UTF-16": TABLE.encode("utf-16"),
    "tabs": 'file_name\tlabel\tcaption\nb.png\tdog\t"it says ""hi"", twice\nover"\na.png\tcat\tGröße; 2\n',
    "semicolons": 'File Name;Label;Caption;\nb.png;dog;"it says ""hi"", twice\nover";\n;;;\na.png;cat;"Größe; 2";\n',
    "a title and blank lines": "My pictures, 2024\n\n" + TABLE.replace("a.png", "\n.\\a.png") + "\n\n",
    "pandas' index": ',file_name,label,caption\n0,b.png,dog,"it says ""hi"", twice\nover"\n1,a.png,cat,Größe; 2\n',
}


def with_table(root, content, name="metadata.csv"):
    return write_files(root, {"a.png": PNG, "b.png": PNG, name: content})


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    batch = whole(with_table(tmp_path, SAME_TABLE[form]))
    assert (batch["name"], batch["label"].tolist()) == (["b.png", "a.png"], [1, 0])
    assert batch["text"] == ['it says "hi", twice\nover', "Größe; 2"]


@pytest.mark.parametrize(
    ("name", "content", "columns", "expected"),
    [
        ("list.txt", "b.png 7\na.png 3\n", None, [7, 3]),
        ("train.csv", "id,breed\nb,pug\na,collie\n", None, [1, 0]),
        ("ages.tsv", "path\tage\nb.png\t2.5\na.png\t4\n", None, [2.5, 4]),
        ("tags.csv", "file,old,wet,x\nb.png,1,0,9\na.png,TRUE,1,9\n", {"label": ["wet", "old"]}, [[0, 1], [1, 1]]),
        (
            "tags.jsonl",
            '{"file": "b.png", "labels": ["y", "x"]}\n\n{"file": "a.png", "labels": []}',
            None,
            [[1, 1], [0, 0]],
        ),
        ("metadata.parquet", table_bytes({"file_name": ["b.png", "a.png"], "label": [4, 2]}), None, [4, 2]),
    ],
)
def test_kinds_of_labels(tmp_path, name, content, columns, expected):
    source = with_table(tmp_path, content, name) / ("" if name.endswith("parquet") else name)
    labels = whole(source, columns=columns)["label"]
    assert labels.tolist() == expected and labels.dtype == (
        torch.int64 if np.array(expected).ndim == 1 and expected[0] != 2.5 else torch.float32
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("file,label\ngone.png,1\na.png,1\nb.png,2\n", "'gone.png' of .*metadata.csv is listed, but is not there"),
        ("id,label\n17,1\na,1\nb,2\n", "'17' of .* is listed, but is not there"),
        ("file,label\na.png,\nb.png,2\n", "'a.png' of .* has no label"),
        ("file,label\n../x.png,1\na.png,2\n", "'../x.png' .* lies outside its folder"),
        ("file,label\n/etc/x.png,1\na.png,2\n", "lies outside its folder"),
        ("file,kind,size\na.png,1,2\nb.png,2,3\n", "'kind', 'size' could each be the label"),
        ("file,text\na.png,one, two\nb.png,three\n", "may lack its quotes"),
        ("file,text\na.png,one\nb.png,two, three\n", "may lack its quotes"),
        ('file,text\na.png,"one\nb.png,three\n', "quotes do not close"),
        ("file,label\na.png,1\nb.png,two\n", "numbers as labels, but 'two'"),
        ("file,label\na.png,1.5\nb.png,n/a\n", "'b.png' of .* has no label"),
        ("one,two\nthree,four\n", "none of its rows names a file"),
    ],
)
def test_a_bad_table_is_named(tmp_path, rows, message):
    write_files(tmp_path, {"x.png": PNG})
    with pytest.raises(DataError, match=message):
        module(with_table(tmp_path / "set", rows)).setup()


def test_a_class_is_one_however_its_letters_were_typed(tmp_path):
    rows = "file,label\na.png,caf\u00e9\nb.png,\uff43afe\u0301\n"
    assert module(with_table(tmp_path, rows)).classes == ["caf\u00e9"]


def test_rows_without_files_can_be_skipped_and_files_without_rows_are_counted(tmp_path):
    with pytest.warns(UserWarning) as caught:
        assert named_labels(with_table(tmp_path, "file,label\nc.png,1\na.png,2\n"), on_error="skip") == [("a.png", 2)]
    assert "b.png has no row" in str(caught[0].message) and "c.png" in str(caught[1].message)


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


def aged(root):
    for path in [root, *root.rglob("*")]:
        os.utime(path, (1e9, 1e9))
    return root


@pytest.mark.parametrize("kind", ["folder", "zip", "shard"])
def test_a_large_source_is_indexed_once_and_again_when_it_or_the_index_changes(tmp_path, kind, monkeypatch):
    def write(count):
        files = {f"{n % 2}/{n}.png": PNG for n in range(count)}
        if kind == "folder":
            return write_files(tmp_path / "set", files)
        members = [(name[:-3] + field, each) for name in files for field, each in (("png", PNG), ("cls", name[0]))]
        return (
            write_files(tmp_path / "set", {name: zip_bytes(files, 0) if kind == "zip" else tar_bytes(members)}) / name
        )

    def count():
        return len(module(source, cache_dir=tmp_path / "cache").dataset("train"))

    name = "a.zip" if kind == "zip" else "a.tar"
    source = write(2100)
    aged(tmp_path / "set")
    assert count() == 2100
    with monkeypatch.context() as patch:
        for owner, method in ((Folder, "listing"), (zipfile.ZipFile, "infolist"), (tar_archive.TarArchive, "members")):
            patch.setattr(owner, method, None)
        assert count() == 2100
    for file in tmp_path.glob("cache/*.npz"):
        file.write_bytes((content := file.read_bytes())[:900] + bytes(9) + content[909:])
    assert count() == 2100
    write(2101)
    assert count() == 2101
    shutil.rmtree(tmp_path / "cache"), (tmp_path / "cache").touch()
    assert count() == 2101


@pytest.mark.parametrize("kind", ["class folders", "zip", "shards", "Parquet"])
def test_what_vanishes_or_changes_after_setup_is_no_damage(tmp_path, kind):
    (data := module(write_kind(kind, tmp_path))).setup()
    for file in filter(Path.is_file, list(tmp_path.rglob("*"))):
        file.unlink() if kind == "class folders" else file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StorageError, match="vanished|changed"):
        data.batch("train", [0])


def test_a_pack_states_its_size_first_and_follows_its_files(tmp_path, caplog, monkeypatch):
    source = write_files(tmp_path, class_files())
    with caplog.at_level("INFO", "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        whole(source, pack=True)
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert f"keeping {sum(picture(n).size for n in range(15)):,} bytes decoded" in caplog.text
    write_files(tmp_path, {"cat/00.png": encoded(picture(99))})
    assert plain(whole(source, pack=True)) == plain(whole(source))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 0, 9))
    with pytest.raises(ConfigError, match="would write about .* has 9 bytes free"):
        whole(source, pack=True, channels=1)


@pytest.mark.parametrize(("limit", "packs"), [(10**6, 1), (10, 0)])
def test_auto_packs_only_small_sets(tmp_path, monkeypatch, limit, packs):
    monkeypatch.setattr("feedline.storage.cache.policy.MOST_AUTO_PACKED_BYTES", limit)
    whole(write_files(tmp_path / "set", class_files()), pack="auto", cache_dir=tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/images-2-*/manifest.json"))) == packs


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
