import pytest

from feedline import DataError
from feedline.datamodules import SequenceDataModule
from feedline.datamodules.sequences.label_files import NamedLabels
from feedline.layouts.classes import Classes
from feedline.util.texts import FlatTexts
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
    assert numbers(labels=wild) == [1, 0] and numbers(labels=wild, classes=["bona-fide", "spoof"]) == [0, 1]
    assert numbers(labels=wild, classes=["spoof", "bonafide"]) == numbers(labels=[wild, protocol]) == [1, 0]


@pytest.mark.parametrize("sentence", ['"a b c', '"雨です', '"a" b', '"two\nlines"'])
def test_a_quotation_mark_moves_no_label(tmp_path, sentence):
    rows = [f"{n}.wav\t{sentence if n % 2 == 0 else 'x'}\t{'abab'[n]}\tz" for n in range(4)]
    (tmp_path / "t.tsv").write_text("\n".join(["path\tsentence\tlabel\tother", *rows]))
    data = SequenceDataModule(train=clips(tmp_path / "clips", 4), labels=tmp_path / "t.tsv")
    assert data.field("train", "label").tolist() == [0, 1, 0, 1]


def named(tmp_path, text, names="abc", file="t.csv", column=None, classes=None):
    (tmp_path / file).write_text(text)
    return NamedLabels(tmp_path / file, set(names), str, column, Classes(given=classes))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("fsd50k.csv", 'fname,labels,mids,split\na,"Dog,Bark",x,val\nb,"Bark,Dog",y,val\nc,Dog,z,train\n'),
        (
            "audioset.csv",
            "# Segments csv created Sun Mar  5 10:54:31 2017\n"
            "# num_ytids=3, num_segs=3, num_unique_labels=2, num_positive_labels=5\n"
            "# YTID, start_seconds, end_seconds, positive_labels\n"
            'a, 30.000, 40.000, "Dog,Bark"\nb, 0.000, 10.000, "Bark,Dog"\nc, 30.000, 40.000, "Dog"\n',
        ),
        ("bare.txt", "a Dog|Bark\nb Bark|Dog\nc Dog"),
        ("t.jsonl", '{"id":"a","tags":["Dog","Bark"]}\n{"id":"b","tags":["Bark","Dog"]}\n{"id":"c","tags":["Dog"]}'),
    ],
)
def test_several_labels(tmp_path, file, text):
    column, flaws = named(tmp_path, text, file=file).column_for(FlatTexts.of("abc"))
    assert (column.values.tolist(), column.vocabulary.names, flaws) == ([[1, 1], [1, 1], [0, 1]], ["Bark", "Dog"], {})
    assert column.by_name and column.rules == {"several labels"}
    column, flaws = named(tmp_path, text, file=file, classes=["Dog", "Owl", "Bark"]).column_for(FlatTexts.of("ca"))
    assert column.values.tolist() == [[1, 0, 0], [1, 0, 1]] and not flaws


def test_each_row_without_a_usable_label_says_why(tmp_path):
    labels = named(tmp_path, "a,7\nb,NA\nc,owl\nd,3\n", "abcde", classes=[3, 7])
    column, flaws = labels.column_for(FlatTexts.of("abcde"))
    assert column.values[[0, 3]].tolist() == [1, 0] and list(flaws) == [1, 2, 4]
    assert "list 'NA' in classes" in flaws[1] and "'owl'" in flaws[2] and "'e' has no label" in flaws[4]


def test_another_column_of_the_label_tables(tmp_path):
    labels = named(tmp_path, "filename,Fold,target,category\na,1,14,owl\nb,,0,dog\nc,5,0,dog\n")
    assert labels.vocabulary is None and labels.column_for(FlatTexts.of("ca"))[0].values.tolist() == [0, 14]
    assert labels.cells_for("fold", FlatTexts.of("cbax")) == ["5", None, "1", None]
    assert labels.cells_for("take", FlatTexts.of("a")) is None


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ('file,said,label\na,"open,cat\nb,"x, y",dog\nc,"a" b,"cat"\n', None),
        (",file,x,x\n7,a,1,cat\n8,b,1,dog\n9,c,2,cat\n", 3),
        (",label\na,cat\nb,dog\nc,cat\n", None),
        ("cat,a\ndog,b\ncat,c\nexported today\n", None),
        ("x,ant\ny,bee\na,cat\nb,dog\nc,cat\n", None),
        ("file label\n" + "".join(f"x{n} dog\n" for n in range(9000)) + "a cat\nb\tdog\nc cat\nx y  dog", None),
    ],
    ids=["stray quotes", "twin titles", "names as index", "a footer", "unknown rows first", "names far down"],
)
def test_untidy_label_tables(tmp_path, text, column):
    labels = named(tmp_path, text, column=column)
    assert labels.vocabulary.names == ["cat", "dog"]
    assert labels.column_for(FlatTexts.of("abc"))[0].values.tolist() == [0, 1, 0]
