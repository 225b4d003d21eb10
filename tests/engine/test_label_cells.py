"""What the cells of a label column mean, however people write them."""

import itertools

import numpy as np
import pytest

from feedline import DataError
from feedline.layouts.label_columns import labels_from, labels_from_columns

IMAGENET = ["tench, Tinca tinca", "maillot", "maillot, tank suit", "goldfish, Carassius auratus", "crane"]
CARDS = [f"{rank} of {suit}" for rank in ("ace", "two", "six", "ten", "king") for suit in ("clubs", "hearts", "spades")]
WEATHER = [
    " ".join(words)
    for size in (2, 3)
    for words in itertools.combinations(["clear", "haze", "road", "tree", "wet"], size)
]


def read(cells, title="label", classes=None):
    return labels_from(title, cells, "t.csv", classes)


def names_in(column):
    assert column.values.dtype == np.float32
    return [{column.vocabulary.names[place] for place in np.flatnonzero(row)} for row in column.values]


@pytest.mark.parametrize("title", ["label", "labels", "tags"])
@pytest.mark.parametrize(
    ("write", "is_new"),
    [
        *((separator.join, True) for separator in (",", ", ", ";", "; ", " , ")),
        *((write, False) for write in ("|".join, " | ".join, str, list, lambda names: str(np.array(names)))),
        (lambda names: str(names).replace("'", '"'), False),
        (lambda names: str(names).replace("'", ""), False),
    ],
)
def test_several_labels_however_they_are_written(title, write, is_new):
    rows = [["Dog", "Loud bark"], ["Loud bark", "Dog"], ["Dog"], ["Cat", "Dog"]]
    column, missing = read([*map(write, rows), None], title)
    assert names_in(column) == [*map(set, rows), set()] and missing == [4]
    assert column.vocabulary.names == ["Cat", "Dog", "Loud bark"] and column.by_name
    assert column.rules == ({"several labels"} if is_new else set())


@pytest.mark.parametrize(
    ("title", "cells", "classes", "expected"),
    [
        ("positive_labels", ["/m/09x0r,/t/dd00088"], None, ["/m/09x0r+/t/dd00088"]),
        ("labels", ["Chicken, rooster,Speech", "Speech"], None, ["Chicken, rooster+Speech", "Speech"]),
        ("label", ["a,b", "b, a", "a", "b"], None, ["a+b", "a+b", "a", "b"]),
        ("label", ["a, b", "a, c", "b, c", "a", "b", "c"], None, ["a+b", "a+c", "b+c", "a", "b", "c"]),
        ("tags", ["wet hot", "wet"], None, ["wet+hot", "wet"]),
        ("labels", ["scab rust", "scab", "rust"], None, ["scab+rust", "scab", "rust"]),
        ("labels", WEATHER, None, [each.replace(" ", "+") for each in WEATHER]),
        ("label", ["Chicken, rooster, Speech"], ["Speech", "Chicken, rooster"], ["Chicken, rooster+Speech"]),
        ("label", ["hot dog cat", "hot dog"], ["hot dog", "cat", "dog"], ["hot dog+cat", "hot dog"]),
        ("label", ["Dog,Owl", "Dog"], ["Dog", "Cat"], ["Dog+Owl", "Dog"]),
        ("label", ['["caf\\u00e9"]', "('a', 'b')", "a|NA"], None, ["café", "a+b", "a"]),
        ("label", ["1|10", "2"], None, ["1+10", "2"]),
        ("label", ["1,10", "2"], [1, 2, 10], ["1+10", "2"]),
        ("label", [[2, 0], [1]], ["1", "2", "3"], ["3+1", "2"]),
        *(
            ("label", cells, ["z", "y", "x"], ["x+z", "y"])
            for cells in (
                [[2, 0], [1]],
                ["[2, 0]", "[1]"],
                ["2 0", "1"],
                ["0,2", "1"],
                ["2|0", 1],
                [[1, 0, 1], [0, 1, 0]],
            )
        ),
    ],
)
def test_lists_are_told_by_the_title_the_classes_or_their_parts(title, cells, classes, expected):
    assert names_in(read(cells, title, classes)[0]) == [set(each.split("+")) for each in expected]


@pytest.mark.parametrize("title", ["label", "labels"])
@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (IMAGENET, None),
        (IMAGENET[:3], None),
        (CARDS, None),
        (["Chicken, rooster", "Inside, small room", "Inside, public space", "Speech"], None),
        (["golden retriever", "labrador retriever", "pug"], None),
        (["air hockey", "hockey", "sumo wrestling", "water polo"], None),
        (["1,2-dichloroethane", "1,2-dioxin", "[noise]"], None),
        *((cells, cells) for cells in (["a,b", "b,a", "a"], ["a|b", "NA", "[1]"], ["7", "a", "A"])),
    ],
)
def test_one_name_may_hold_commas_and_spaces(title, cells, classes):
    column, missing = read(cells, title, classes)
    assert column.values.dtype == np.int64 and column.values.tolist() == [sorted(cells).index(each) for each in cells]
    assert column.vocabulary.names == sorted(cells) and not missing and not column.rules


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("label", ["Dog, Bark", "Dog"]),
        ("label", ["Paris,France", "Lyon,France"]),
        ("label", ["cat dog", "cat", "dog"]),
        ("label", WEATHER),
        ("labels", ["sad", "very sad", "glad", "very glad"]),
        ("tags", ["golden retriever", "labrador retriever"]),
        ("labels", ["1,2", "3"]),
        ("label", ["1,2,3", "3"]),
        ("Target", ["16 0", "7"]),
        ("label", [[1, 2], [0]]),
        ("label", ["[1, 2]", "[0]"]),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(title, cells):
    with pytest.raises(DataError, match=r"t\.csv .* classes=\[\.\.\.\]"):
        read(cells, title)


@pytest.mark.parametrize("cells", [[[0, 3]], [[-1]], [[0.5, 1]], [{"a": 1}], [[[1]]], [b"a"], [1.5, float("inf")]])
def test_what_is_no_label_is_refused(cells):
    with pytest.raises(DataError, match=r"t\.csv"):
        read(cells, classes=["a", "b", "c"])


@pytest.mark.parametrize("mark", [None, float("nan"), "", " ", "NA", "N/A", "n/a", "nan", "NULL", "#N/A", "<NA>"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["dog", "cat"], np.int64([1, 0, 0])),
        ([7, 3], np.int64([7, 3, 0])),
        (["7.0", "3,0"], np.int64([7, 3, 0])),
        (["1,5", ".25"], np.float32([1.5, 0.25, 0])),
        ([1.5, 1e-12], np.float32([1.5, 1e-12, 0])),
        (["bonafide", "spoof"], np.int64([1, 0, 0])),
        (["a|b", "b"], np.float32([[1, 1], [0, 1], [0, 0]])),
    ],
)
def test_a_missing_label_is_no_class(mark, cells, expected):
    column, missing = read([*cells, mark])
    assert column.values.dtype == expected.dtype and np.array_equal(column.values, expected) and missing == [2]
    assert column.rules == ({"missing labels"} if isinstance(mark, str) and mark.strip() else set())


def test_a_column_for_each_class_may_lack_a_cell():
    cells = {"old": ["TRUE", "false", None], "wet": ["1", "NA", "0"]}
    column, missing = labels_from_columns(cells, "t.csv")
    assert column.values.tolist() == [[1, 1], [0, 0], [0, 0]] and missing == [1, 2]
