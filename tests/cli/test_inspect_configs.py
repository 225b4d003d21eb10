"""The configs that `feedline inspect` writes run, and hide nothing."""

from pathlib import Path

import pytest

from feedline.cli import main
from feedline.storage.entries import Entry
from support.inspecting import KINDS, Inspected, files, photo, sound, table
from support.lmdbs import random_images, write_datums
from support.pictures import tar_bytes, write_files, zip_bytes
from support.predictions import read_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

JPEG_XL = b"\xff\x0a" + bytes(30)


def test_the_model_covers_numbers_that_only_validation_has(capsys):
    images = random_images(6, (3, 8, 8))
    write_datums(Path("train"), images[:4], [0, 1, 0, 1])
    write_datums(Path("val"), images[4:], [1, 4])
    seen = Inspected(capsys, {}, "train", "--val=val")
    assert seen.config["model"]["init_args"]["classes"] == 5 and "Training has no sample of 4" in seen.text


def test_the_splits_are_made_to_agree(capsys):
    grey = {f"train/{'ab'[n % 2]}/{n}.png": photo(n, shape=(16, 16)) for n in range(4)}
    seen = Inspected(capsys, grey | {"val/a/1.png": photo(7, shape=(20, 24, 3)), "val/b/2.png": photo(8)})
    assert seen.data.batch("val", [0, 1])["image"].shape == seen.data.batch("train", [0, 1])["image"].shape
    seen = Inspected(capsys, files("wav", {"talk/train": 3}) | {"talk/dev/a.wav": sound(9, 16_000)}, "set/talk")
    assert seen.data.lengths("val").tolist() == [100]


@pytest.mark.parametrize("place", ["train", "val"])
def test_unread_files_are_counted_apart_from_damaged_ones(place, capsys):
    odd = {"a/new.jxl": JPEG_XL, "stray.png": photo(50), "a/renamed.png": JPEG_XL, "b/cut.png": photo(51)[:60]}
    members = files("png", {"train/a": 3, "train/b": 3, "val/a": 2, "val/b": 2})
    seen = Inspected(capsys, members | {f"{place}/{name}": content for name, content in odd.items()})
    damaged, unread = seen.text.partition("#   train: ")[0].partition("damaged: 1\n")[2].split("not read: 3\n")
    assert [name for name in odd if name in damaged] == ["b/cut.png"]
    assert [name for name in odd if name in unread] == ["a/new.jxl", "stray.png", "a/renamed.png"]
    assert (len(seen.data.dataset("train")), len(seen.data.dataset("val"))) == (6, 4)


def test_a_listed_file_that_is_not_read_is_not_damaged(capsys):
    rows = [*labelled("png"), ("new.jxl", "a")]
    seen = Inspected(capsys, loose("png") | {"new.jxl": JPEG_XL, "labels.csv": table([("file", "label")], rows)})
    assert "damaged: 0\n#   not read: 1\n" in seen.text and seen.counts("train").total() < 12


def test_a_missing_shard_is_not_read(capsys):
    shards = {f"s-{k}.tar": tar_bytes({f"{n}.wav": sound(n) for n in range(6 * k, 6 * k + 6)}) for k in (1, 2)}
    seen = Inspected(capsys, shards, "set/s-{0..2}.tar")
    assert "damaged: 0\n#   not read: 1\n" in seen.text and "utterances: 12" in seen.text


def test_warnings_of_opening_appear_and_those_of_probing_do_not(capsys):
    seen = Inspected(capsys, files("png", {"a": 6, "b": 6}) | {"no: #1/notes.md": b""})
    assert len(seen.warnings) == 1 and "'no: #1' hold no samples" in seen.warnings[0]


def labelled(suffix, start=0, count=12):
    return [(f"{n}.{suffix}", "ab"[n % 2]) for n in range(start, start + count)]


def loose(suffix, count=12):
    return {f"{n}.{suffix}": KINDS[suffix](n) for n in range(count)}


def beside_archive(suffix):
    rows = [(name.partition(".")[0], label) for name, label in labelled(suffix)]
    return {"files.zip": zip_bytes(loose(suffix)), "labels.csv": table([("id", "label")], rows)}


def split_tables(suffix):
    header = [("file", "label")]
    tables = {"train.csv": table(header, labelled(suffix)), "test.csv": table(header, labelled(suffix, 12, 4))}
    return loose(suffix, 16) | tables


def kaldi_root():
    members = {f"audio/{name}": content for name, content in loose("wav", 16).items()}
    for split, numbers in {"train": range(12), "test": range(12, 16)}.items():
        members[f"data/{split}/wav.scp"] = table(
            [], [(f"u{n}", Path(f"set/audio/{n}.wav").absolute()) for n in numbers], " "
        )
        members[f"data/{split}/utt2spk"] = table([], [(f"u{n}", f"s{n // 2}") for n in numbers], " ")
    return members


def librispeech_root():
    members = {}
    for speaker, (split, count) in enumerate({"train-clean-100": 12, "dev-clean": 3, "test-clean": 4}.items()):
        names = [f"{speaker}-1-{n:04}" for n in range(count)]
        members |= {f"{split}/{speaker}/1/{name}.wav": sound(20 * speaker + n) for n, name in enumerate(names)}
        members[f"{split}/{speaker}/1/{speaker}-1.trans.txt"] = table([], [(name, "A WORD") for name in names], " ")
    return members


def several_labels(suffix="png"):
    rows = [(f"{n}.{suffix}", ["cat|dog", "cat", "dog", "cat|owl"][n % 4]) for n in range(12)]
    return loose(suffix) | {"labels.csv": table([("file", "label")], rows)}


# The files, the path below them, the DataModule, and the samples of training with validation, and of the test.
LAYOUTS = {
    "AVIF": (lambda: {f"{'ab'[n % 2]}/{n}.avif": photo(n, "AVIF") for n in range(12)}, "", "Image", 12, 0),
    "HEIC's suffix": (lambda: {f"{'ab'[n % 2]}/{n}.heic": photo(n) for n in range(12)}, "", "Image", 12, 0),
    "photographs and a film": (lambda: files("png", {"a": 6, "b": 6}) | {"a/film.mp4": b""}, "", "Image", 12, 0),
    "a table beside pictures in a zip": (lambda: beside_archive("png"), "", "Image", 12, 0),
    "a table beside audio in a zip": (lambda: beside_archive("wav"), "", "Sequence", 12, 0),
    "that table itself": (lambda: beside_archive("wav"), "labels.csv", "Sequence", 12, 0),
    "a .txt table": (lambda: loose("png") | {"all.txt": table([], labelled("png"), " ")}, "all.txt", "Image", 12, 0),
    "tables of pictures by split": (lambda: split_tables("png"), "", "Image", 12, 4),
    "tables of audio by split": (lambda: split_tables("wav"), "", "Sequence", 12, 4),
    "LibriSpeech": (librispeech_root, "", "Sequence", 15, 4),
    "Kaldi": (kaldi_root, "data", "Sequence", 12, 4),
    "several labels": (several_labels, "", "Image", 12, 0),
    "several labels of audio": (lambda: several_labels("wav"), "", "Sequence", 12, 0),
    "several labels of shapes": (lambda: several_labels("xyz"), "labels.csv", "PointCloud", 12, 0),
    "shapes by split": (lambda: files("xyz", {"train": 4, "val": 2, "test": 3}), "", "Voxel", 6, 3),
    "a stray shape": (lambda: files("xyz", {"a": 6, "b": 6, ".": 1}), "", "PointCloud", 12, 0),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_a_config_that_trains(layout, capsys):
    members, path, module, trained, tested = LAYOUTS[layout]
    seen = Inspected(capsys, members(), f"set/{path}")
    assert type(seen.data).__name__ == f"{module}DataModule" and "damaged: 0" in seen.text
    assert len(seen.data.dataset("train")) + len(seen.data.dataset("val")) == trained
    assert sum(len(seen.data.dataset(name)) for name in seen.data.split_names("test")) == tested
    seen.fit()


@pytest.mark.parametrize("suffix", KINDS)
def test_each_of_several_labels_is_on_both_sides(suffix, capsys):
    data = Inspected(capsys, several_labels(suffix), "set/labels.csv").data
    for split in ("train", "val"):
        assert data.batch(split, range(len(data.dataset(split))))["label"].any(0).tolist() == [True] * 3


@pytest.mark.slow
def test_the_example_for_shapes_learns_and_predicts_several_labels(capsys):
    rows = [(f"{n}.xyz", ["a|b", "a|b", "a|b|c"][n % 3]) for n in range(12)]
    members = loose("xyz") | {"labels.csv": table([("file", "label")], rows)}
    Path("mine.yaml").write_text(Inspected(capsys, members, "set/labels.csv").text)
    quick = ["--trainer.max_steps=20", "--trainer.logger=false", "--data.num_workers=0"]
    assert main(["fit", "--config=mine.yaml", "--resume=first", *quick]) == 0
    write_files(Path("new"), {"0.xyz": KINDS["xyz"](3)})
    assert main(["predict", "--resume=first", "new", "--output=out.jsonl"]) == 0
    (row,) = read_rows("out.jsonl")
    assert row["label"][:2] == ["a", "b"] and min(row["scores"][:2]) > 0.8


def test_recognising_lists_a_folder_once(monkeypatch, capsys):
    walks, walk = [], Entry.walk
    monkeypatch.setattr(Entry, "walk", lambda folder: walks.append(folder) or walk(folder))
    write_files(Path("set"), {"a/notes.odt": b""})
    assert main(["inspect", "set"]) == 1 and "no source that Feedline knows" in capsys.readouterr().err
    assert len(walks) == 1
