"""The splits that `feedline inspect` chooses leak nothing, and have each class on both sides."""

import pytest

from feedline.cli import main
from support.inspecting import Inspected, files, photo, table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("suffix", ["png", "xyz"])
@pytest.mark.parametrize("options", [[], ["--sample=3"]])
def test_small_classes_are_on_both_sides(suffix, options, capsys):
    seen = Inspected(capsys, files(suffix, {"a": 30, "b": 2, "c": 2, "d": 3}), "set", *options)
    assert set(seen.counts("train")) == set(seen.counts("val")) == set("abcd") and not seen.warnings
    assert seen.arguments["stratify"] == "label"


def test_a_class_of_one_sample_leaves_no_validation(capsys):
    seen = Inspected(capsys, files("png", {"a": 20, "lone": 1}))
    assert not seen.data.split_names("val") and "ValidateEvery" not in seen.text
    assert "no validation, as the classes 'lone' have one sample each" in seen.warnings[0]
    seen.fit()


@pytest.mark.parametrize(
    ("label_of", "group_by"),
    [(lambda n: "ab"[n % 2], "speaker"), (lambda n: f"s{n // 6}", None)],
    ids=["word", "voice"],
)
def test_speakers_stay_apart_where_the_label_allows(label_of, group_by, capsys):
    clips = files("wav", {"clips": 30})
    rows = [(path, f"s{n // 6}", label_of(n)) for n, path in enumerate(clips)]
    seen = Inspected(capsys, clips | {"all.csv": table([("path", "speaker", "label")], rows)}, "set/all.csv")
    trained, held = (set(seen.data.field(split, "speaker")) for split in ("train", "val"))
    assert seen.arguments.get("group_by") == group_by and trained.isdisjoint(held) == bool(group_by)
    assert set(seen.counts("train")) == set(seen.counts("val")) == set(map(label_of, range(30)))
    assert len(seen.warnings) == (0 if group_by else 1)


def test_copies_under_other_names_stay_on_one_side(capsys):
    copies = {f"a/{n}-copy.png": photo(n) for n in range(6)}
    seen = Inspected(capsys, files("png", {"a": 14, "b": 20}) | copies)
    trained, held = ({name.replace("-copy", "") for name in seen.data.field(each, "name")} for each in ("train", "val"))
    assert trained.isdisjoint(held) and not seen.warnings


def test_copies_that_must_leak_leave_no_validation(capsys):
    seen = Inspected(capsys, files("png", {"a": 10}) | {f"b/{n}.png": photo(99) for n in range(4)})
    assert not seen.data.split_names("val") and "3 sample(s) repeat others, as 'b/1.png' does 'b/0.png'" in seen.text


@pytest.mark.parametrize("suffix", ["png", "xyz"])
@pytest.mark.parametrize("paths", [["set"], ["set/train", "--val=set/val"]])
def test_a_class_that_only_validation_has(suffix, paths, capsys):
    seen = Inspected(capsys, files(suffix, {"train/a": 3, "train/c": 3, "val/a": 1, "val/b": 2}), *paths)
    assert seen.data.classes == ["a", "c", "b"] and seen.counts("val") == {"a": 1, "b": 2}
    assert 3 in (seen.config["model"]["init_args"].get(name) for name in ("classes", "class_count"))
    assert seen.warnings == [
        "Training has no sample of 'b', which 'val' scores.",
        "'val' has no sample of 'c', so its scores leave that out.",
    ]


@pytest.mark.parametrize("tested", ["test", "test/unknown"])
def test_hidden_labels_are_not_tested_on(tested, capsys):
    seen = Inspected(capsys, files("png", {"train/a": 6, "train/b": 6, tested: 3}))
    assert "test" not in seen.arguments and seen.counts("train") + seen.counts("val") == {"a": 6, "b": 6}
    assert len(seen.warnings) == 1 and "labels are hidden" in seen.warnings[0]


def test_validating_on_the_training_samples_is_declined(capsys):
    seen = Inspected(capsys, files("png", {"a": 6, "b": 6}), "set", "--val=set")
    assert seen.counts("train") + seen.counts("val") == {"a": 6, "b": 6} and "holds every training" in seen.text


@pytest.mark.parametrize("task", ["count --examples=80", "configurations --versions=3"])
def test_scenes_are_not_evaluated_on_themselves(task, capsys):
    kind, option = task.split()
    assert main(["generate", "scenes", kind, "made", option]) == 0
    capsys.readouterr()
    seen = Inspected(capsys, {}, "made")
    assert "val_fraction" in seen.arguments and not {"val", "test"} & set(seen.arguments) and not seen.warnings
    assert set(seen.data.field("val", "label")) == set(seen.data.field("train", "label"))


def test_name_lists_lose_what_validation_names(capsys):
    lists = {"train.txt": table([], [[n] for n in range(6)]), "dev.txt": table([], [[5], [6]])}
    seen = Inspected(capsys, files("wav", {"wav": 7}) | lists, "set/train.txt", "--val=set/dev.txt")
    assert [seen.data.field(split, "name").tolist() for split in ("train", "val")] == [list("01234"), ["5", "6"]]
    assert len(seen.warnings) == 1 and "left out of training" in seen.warnings[0]
