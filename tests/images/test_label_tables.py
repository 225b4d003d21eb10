"""Labels from a table beside the images, however it was saved."""

import numpy as np
import pytest
import torch

from feedline import DataError
from support.image_sets import PNG, module, named_labels, whole
from support.pictures import (
    table_bytes,
    write_files,
)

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
