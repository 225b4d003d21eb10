"""Which images make a split, and how its classes are numbered."""

import pytest

from feedline import ConfigError, DataError
from support.image_sets import PNG, module, named_labels, whole
from support.lmdbs import random_images, write_datums
from support.pictures import (
    tar_bytes,
    write_files,
    zip_bytes,
)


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
