"""Tables as they ship, and as people save them."""

import gzip
import json

import pytest

from feedline import DataError
from feedline.layouts.text_tables import read_table
from feedline.storage.containers.folder import entry_at

ROWS = [{"image": "a.jpg", "caption": "A dog , wet ."}, {"image": "b.jpg", "caption": '" Stop " says a sign'}]
LINES = "\n".join(map(json.dumps, ROWS))


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(entry_at(tmp_path / name), {"a.jpg", "b.jpg", "my b.jpg"}.__contains__, ["image", "caption"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.txt", 'image,caption\na.jpg,"A dog , wet ."\nb.jpg,""" Stop "" says a sign"\n'),
        ("Flickr8k.token.txt", 'a.jpg#0\tA dog , wet .\r\nb.jpg#1\t" Stop " says a sign\r\n'),
        (
            "results.csv",
            'image_name| comment_number| comment\na.jpg| 0| A dog , wet .\nb.jpg| 4   " Stop " says a sign',
        ),
        ("t.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("t.json", LINES),
        ("t.json", json.dumps(ROWS, indent=1)),
        ("t.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
)
def test_captions(tmp_path, name, content):
    columns = read(tmp_path, name, content)
    assert next(iter(columns.values())) == ["a.jpg", "b.jpg"]
    assert columns["caption"] == [row["caption"] for row in ROWS]


def test_a_caption_may_end_in_half_an_emoji(tmp_path):
    assert read(tmp_path, "t.jsonl", '{"caption": "a \\ud83d"}') == {"caption": ["a \ud83d"]}


def test_a_name_may_hold_the_space_that_separates(tmp_path):
    assert read(tmp_path, "t.txt", "a.jpg 1\nmy b.jpg\t2\n") == {"0": ["a.jpg", "my b.jpg"], "1": ["1", "2"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + "\n\n{", "Line 4 of .* is no JSON"),
        (LINES + "\n7", "Line 3 of .* is no JSON object"),
        ("[{}, 7]", "Item 2 of .* is no JSON object"),
        ("[{}", "cut or damaged JSON"),
        ("[{}]\n[{}]", "cut or damaged JSON"),
        ("[" * 5000, "cut or damaged JSON"),
    ],
    ids=range(6),
)
def test_bad_json_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, "t.json", content)
