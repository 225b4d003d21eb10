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
        ("z,1\ndog_1,two\n", "'two' is no number"),
        ('z,1\n"a, b",n/a\n', "'a, b' has no label .* list 'n/a' in classes"),
        ("z,1\ndog_1,0.5\n", "'0.5' is no whole number"),
        ("z,cat,3\n", "set label_column"),
        ("z,cat\na, b,dog\n", "may lack its quotes"),
        ("y,cat\n", "labels none of the names"),
    ],
)
def test_bad_labels(vocoder, text, message):
    (vocoder.folder / "labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        SequenceDataModule(**vocoder.options(), labels=vocoder.folder / "labels.csv").setup()


def test_a_column_by_its_number_and_a_list_of_protocols(tmp_path):
    folder = clips(tmp_path / "clips", 4)
    (first := tmp_path / "a.txt").write_text("S1 0 - - bonafide\nS1 1 - A07 spoof\n")
    (second := tmp_path / "b.txt").write_text("S2 2 - A01 spoof\nS3 3 - - bonafide\n")
    for column, names in ((None, "bonafide spoof spoof bonafide"), (0, "S1 S1 S2 S3"), (3, "- A07 A01 -")):
        data = SequenceDataModule(train=folder, labels=[first, second], label_column=column)
        assert [data.classes[label] for label in data.field("train", "label")] == names.split()
    for column in (1, 5, -1):
        with pytest.raises(DataError, match="has the columns 0 to 4, with the names in 1"):
            SequenceDataModule(train=folder, labels=[first, second], label_column=column).setup()


@pytest.mark.filterwarnings("error::UserWarning")
def test_bona_fide_never_silently_gets_the_other_number(tmp_path):
    def numbers(**options):
        return (
            SequenceDataModule(train=clips(tmp_path / str(len(str(options))), 2), **options)
            .field("train", "label")
            .tolist()
        )

    (wild := tmp_path / "meta.csv").write_text("file,speaker,label\n0.wav,A,bona-fide\n1.wav,B,spoof\n")
    (protocol := tmp_path / "protocol.txt").write_text("S1 7 - - bonafide\n")
    with pytest.warns(UserWarning, match="'bona-fide' gets the number 0"):
        assert numbers(labels=wild) == [0, 1]
    assert numbers(labels=wild, classes=["spoof", "bonafide"]) == numbers(labels=[wild, protocol]) == [1, 0]


@pytest.mark.parametrize("sentence", ['"a b c', '"雨です', '"a" b', '"two\nlines"'])
def test_a_quotation_mark_moves_no_label(tmp_path, sentence):
    rows = [f"{n}.wav\t{sentence if n % 2 == 0 else 'x'}\t{'abab'[n]}\tz" for n in range(4)]
    (tmp_path / "t.tsv").write_text("\n".join(["path\tsentence\tlabel\tother", *rows]))
    data = SequenceDataModule(train=clips(tmp_path / "clips", 4), labels=tmp_path / "t.tsv")
    assert data.field("train", "label").tolist() == [0, 1, 0, 1]
