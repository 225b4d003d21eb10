import pytest

from feedline import DataError
from feedline.datamodules import SequenceDataModule
from support.speech import clips


@pytest.mark.parametrize(
    "text",
    [
        '"a, b",cat\ndog_1,dog\nsub/café,cat\nz,ant\n',
        "\ufeffMy labels\r\n\r\nclip;animal\r\na, b.wav; cat \r\ndog_1;dog\r\n;\r\nsub/café;cat\r\nz;ant",
        "age\tLabel\tfile\n1\tcat\ta, b\n2\tdog\tdog_1\n3\tcat\tsub/café\n4\tant\tz\n",
        "a, b 1\ndog_1\t2E+00\nsub/café 1.0\nz  0\n",
    ],
)
def test_label_tables(vocoder, text):
    (vocoder.folder / "labels").write_bytes(text.encode())
    data = SequenceDataModule(
        **vocoder.options() | {"train": vocoder.names[:2]}, val=["z"], labels=vocoder.folder / "labels"
    )
    assert data.batch("train", [0, 1])["label"].tolist() == [1, 2] and data.batch("val", [0])["label"] == 0


def test_numbered_files_beside_an_index_column(tmp_path):
    folder = clips(tmp_path / "clips", 4)
    (tmp_path / "pandas.csv").write_text(',id,label\n9,8,bird\n0,3,cat\n1,2, "cat"\n2,1,dog\n3,0,dog\n')
    data = SequenceDataModule(train=folder, labels=tmp_path / "pandas.csv")
    assert data.classes == ["bird", "cat", "dog"] and data.batch("train", range(4))["label"].tolist() == [2, 2, 1, 1]
    (tmp_path / "bare.csv").write_text("0,1\n1,0\n2,1\n3,1\n")
    with pytest.raises(DataError, match="More than one column"):
        SequenceDataModule(train=folder, labels=tmp_path / "bare.csv").setup()


def test_labels_from_names_and_protocols(vocoder):
    data = SequenceDataModule(**vocoder.options() | {"train": ["z"]}, labels=r"^(\w)")
    assert data.classes == ["a", "d", "s", "z"] and data.batch("train", [0])["label"] == 3
    (vocoder.folder / "keys").write_text("LA_1 z - - bonafide \r\n\r\nLA_2\tdog_1 alaw tx A07 spoof notrim eval")
    data = SequenceDataModule(**vocoder.options() | {"train": ["z", "dog_1"]}, labels=vocoder.folder / "keys")
    assert data.batch("train", [0, 1])["label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z,cat\ndog_1,dog\n", "'a, b' has no label"),
        ("z,cat\nz,dog\n", "both 'cat' and 'dog'"),
        ("z,cat\ndog_1,Cat\n", "letter cases"),
        ("z,1\ndog_1,n/a\n", "'n/a' is no whole number"),
        ("z,1\ndog_1,0.5\n", "'0.5' is no whole number"),
        ("z,cat,3\n", "set label_column"),
        ("z,cat\na, b,dog\n", "Quote names"),
        ("y,cat\n", "labels none of the names"),
    ],
)
def test_bad_labels(vocoder, text, message):
    (vocoder.folder / "labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        SequenceDataModule(**vocoder.options(), labels=vocoder.folder / "labels.csv").setup()
