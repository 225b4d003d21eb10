"""Corpora in every form, the common rules, and bad rows."""

import bz2
import gzip
import json
import lzma
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import ConfigError, DataError
from support.texts import END, pieces, prose, texts_of, whole, write_lines

TEXTS = prose(12)


def written(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def compressed(suffix, compress):
    return written(f"a.jsonl{suffix}", compress(write_lines(Path("plain.jsonl"), TEXTS).read_bytes()))


def parquet():
    pq.write_table(pa.table({"id": range(len(TEXTS)), "content": TEXTS}), "a.parquet", row_group_size=5)
    return "a.parquet"


def arrow():
    table = pa.table({"text": TEXTS})
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write_table(table)
    return "a.arrow"


def folder():
    for number, text in enumerate(TEXTS):
        written(f"books/{number:02}.txt", text)
    written("books/README.md", "About these books")
    return "books"


def zipped():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number, text in enumerate(TEXTS):
            archive.writestr(f"books/{number:02}.txt", text)
    return "a.zip"


def shards():
    return [write_lines(Path(f"part-{number}.jsonl"), TEXTS[4 * number :][:4]) for number in range(3)]


def from_windows():
    lines = write_lines(Path("plain.jsonl"), TEXTS).read_bytes().replace(b'"text"', b'"Text"')
    return written("A.JSONL", b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n"))


FORMS = {
    "gzip": lambda: compressed(".gz", gzip.compress),
    "bzip2": lambda: compressed(".bz2", bz2.compress),
    "xz": lambda: compressed(".xz", lzma.compress),
    "Zstandard": lambda: compressed(".zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    "JSON array": lambda: written("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
    "pattern": lambda: shards() and "part-*.jsonl",
    **{write.__name__: write for write in (parquet, arrow, folder, zipped, shards, from_windows)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_documents(make, form):
    assert texts_of(make(train=FORMS[form]())) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_plain_text_is_divided_as_asked(make, encoding, line_break):
    file = written("a.txt", f"a\nb\n\n\ncé\n{END}\nd\n".replace("\n", line_break).encode(encoding))
    assert texts_of(make(train=file)) == ["a\nb\n\n\ncé\n", "d\n"]
    assert texts_of(make(train=file, document="paragraph")) == ["a\nb", "cé", "d"]
    assert texts_of(make(train=file, document="line")) == ["a", "b", "cé", "d"]


@pytest.mark.parametrize("name", ["{}.jsonl", "{}/part.jsonl", "data/{}-00000-of-00001.jsonl"])
def test_a_source_gives_the_split_of_its_argument(make, name):
    for split, own in {"train": TEXTS[:6], "validation": TEXTS[6:9], "test": TEXTS[9:]}.items():
        write_lines(Path("set", name.format(split)), own)
    data = make(train="set", val="set", test="set")
    assert [texts_of(data, split) for split in ("train", "val", "test")] == [TEXTS[:6], TEXTS[6:9], TEXTS[9:]]
    assert texts_of(make(val="set", splits={"val": "test"}), "val") == TEXTS[9:]
    assert sorted(texts_of(make(train="set", splits={"train": None}))) == sorted(TEXTS)


def test_a_column_may_name_the_splits(make):
    rows = [{"text": text, "split": "train" if number < 8 else "dev"} for number, text in enumerate(TEXTS)]
    data = make(train=write_lines(Path("a.jsonl"), rows), val="a.jsonl")
    assert (texts_of(data), texts_of(data, "val")) == (TEXTS[:8], TEXTS[8:])


def test_a_source_without_a_training_split_is_read_whole_only_as_train_alone(make):
    write_lines(Path("set/dev.jsonl"), TEXTS[:6])
    write_lines(Path("set/test.jsonl"), TEXTS[6:])
    assert texts_of(make(train="set")) == TEXTS
    with pytest.raises(DataError, match="train"):
        make(train="set", val="set").setup()


def test_documents_that_evaluation_has_are_left_out_of_training_and_predict_removes_none(make):
    train, other = write_lines(Path("a.jsonl"), TEXTS), write_lines(Path("b.jsonl"), TEXTS[3:5])
    with pytest.warns(UserWarning, match="2 of the 12 stored samples of 'train' are also in 'val'"):
        assert texts_of(make(train=train, val=other)) == TEXTS[:3] + TEXTS[5:]
    assert texts_of(make(train=train, predict=other)) == TEXTS


@pytest.mark.parametrize("packing", ["concatenate", None])
@pytest.mark.parametrize("seed", range(3))
def test_documents_are_held_out_whole_and_with_their_copies(make, packing, seed):
    source = write_lines(Path("a.jsonl"), TEXTS + TEXTS[:6])
    data = make(train=source, packing=packing, val_fraction=0.3, test_fraction=0.2, split_seed=seed)
    train, val, test = (texts_of(data, split) for split in ("train", "val", "test"))
    assert sorted(train + val + test) == sorted(TEXTS + TEXTS[:6])
    assert val and test and len({*train, *val, *test}) == sum(len(set(each)) for each in (train, val, test))


def test_one_long_text_is_held_out_by_rows(make):
    data = make(train=written("a.txt", " ".join(map(str, range(300)))), val_fraction=0.25)
    train, val = (pieces(whole(data, split), data.tokenizer.pad_token_id) for split in ("train", "val"))
    assert sorted(train + val) == sorted(pieces(whole(make(train="a.txt")), data.tokenizer.pad_token_id))
    assert len(val) == round(len(train + val) / 4)


def test_a_stored_column_becomes_a_key_and_a_field(make):
    rows = [{"body": f"text {number}", "language": "abcd"[number % 4]} for number in range(12)]
    options = {"train": write_lines(Path("a.jsonl"), rows), "columns": {"text": "body", "lang": "language"}}
    single = make(**options, packing=None)
    assert whole(single)["lang"] == single.field("train", "lang").tolist() == list("abcd" * 3)
    packed = make(**options, val_fraction=0.25, group_by="lang")
    train, val = ({each for row in whole(packed, split)["lang"] for each in row} for split in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (3, 1, 4)
    with pytest.raises(DataError, match=r"columns\['lang'\] names 'absent'"):
        make(**options | {"columns": {"text": "body", "lang": "absent"}}).setup()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"title": "b"}', r"no text in line 2 of .*a.jsonl, which has 'title'. Set columns"),
        ('{"text": null}', r"line 2 of .*a.jsonl: its text is None"),
        ('{"text": "b', r"Line 2 of .*a.jsonl is no JSON"),
        ("7", r"Line 2 of .*a.jsonl is no JSON object"),
        ('{"text": "b", "messages": []}', "could each be the document. Set columns"),
    ],
)
def test_a_bad_row_is_named_or_counted(make, line, message):
    source = written("a.jsonl", f'{{"text": "a"}}\n{line}\n{{"text": "c"}}\n')
    with pytest.raises(DataError, match=message):
        make(train=source).setup()
    data = make(train=source, on_error="skip")
    with pytest.warns(UserWarning, match="1 of"):
        assert texts_of(data) == ["a", "c"]
    assert len(data.skipped["train"]) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.txt", "a\né".encode("latin-1"), r"not UTF-8 text \(line 2\)"),
        ("b.jsonl.gz", gzip.compress(b'{"text": "b"}\n' * 99, mtime=0)[:-9], "cut or damaged"),
        ("b.parquet", b"PAR1 and no more", "b.parquet"),
        ("b.csv", b"text\nb\n", "Save it as JSON Lines"),
        ("b.csv.gz", gzip.compress(b"text\nb\n", mtime=0), "Save it as JSON Lines"),
        ("b.jsonl.txt", b'\n{"text": "b"}\n', "Give it the suffix .jsonl"),
    ],
    ids=["Latin-1", "cut", "Parquet", "CSV", "gzipped CSV", "misnamed JSON Lines"],
)
def test_a_bad_file_is_named_or_counted(make, name, content, message):
    written("set/a.txt", "a")
    written(f"set/{name}", content)
    with pytest.raises(DataError, match=message):
        make(train="set").setup()
    data = make(train="set", on_error="skip")
    with pytest.warns(UserWarning, match=name):
        assert texts_of(data) == ["a"]
    assert len(data.skipped["train"]) == 1


def test_skipping_is_not_suggested_where_every_row_is_bad(make):
    with pytest.raises(DataError, match="None of the 2 sample") as raised:
        make(train=written("a.jsonl", '{"text": null}\n{"text": null}\n')).setup()
    assert "on_error" not in str(raised.value)


def test_no_text_and_no_tokenizer_are_named(make):
    with pytest.raises(DataError, match="holds no text"):
        make(train=written("a.txt", " \n")).setup()
    with pytest.raises(ConfigError, match="set tokenizer"):
        make(train=written("b.txt", "b"), tokenizer=None).setup()
