"""`feedline inspect` tells text from lists of other files."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from feedline.cli import main
from support.pictures import encoded, picture, write_files
from support.texts import prose, write_lines, write_tokens

SENTENCES = [
    f"Here is the sentence {'ab' * number}, which mentions a.png and b.wav in passing." for number in range(60)
]
TOKENS = [list(range(5 + number, 400)) for number in range(20)]


def book():
    write_files(Path("set"), {"a.png": encoded(picture(0)), "book.txt": "\n".join(SENTENCES).encode()})
    return "set/book.txt"


def books():
    return write_files(Path("set"), {f"{number}.txt": text.encode() for number, text in enumerate(prose(20))})


def table():
    Path("set").mkdir()
    for split, seed in (("train", 0), ("validation", 1)):
        pq.write_table(pa.table({"text": prose(20, seed), "url": ["http://a/b.png"] * 20}), f"set/{split}.parquet")
    return "set"


def chats():
    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "a"}] for text in prose(20)]
    return write_lines(Path("chats.jsonl"), [{"messages": each} for each in turns])


def long_chats():
    rows = [{"prompt": "?" * count, "completion": "a"} for count in range(3000, 3021)]
    return write_lines(Path("long.jsonl"), rows)


def damaged():
    return write_lines(Path("a.jsonl"), [*prose(20), {"title": "a"}])


def nanogpt():
    write_tokens("nanoGPT", Path("set/train.bin"), TOKENS[:15])
    return write_tokens("nanoGPT", Path("set/val.bin"), TOKENS[15:]).parent


def megatron():
    return write_tokens("Megatron", Path("a_text_document.bin"), TOKENS, "<i4").with_suffix(".idx")


EXPECTED = {
    book: ("documents: 1,", {"tokenizer": "bytes", "val_fraction": 0.1}),
    books: ("documents: 20,", {"val_fraction": 0.1}),
    table: ("documents: 20,", {"val": "set"}),
    chats: ("only the assistant's turns", {"batch_size": 4}),
    damaged: ("no text in line 21", {"on_error": "skip"}),
    long_chats: ("longer than length=3012", {"length": 3012, "on_error": "skip"}),
    nanogpt: ("largest token: 399", {"token_dtype": "uint16", "val": "set"}),
    megatron: ("type: int32", {"val_fraction": 0.1}),
}


@pytest.mark.parametrize("write", EXPECTED)
@pytest.mark.sampled(3)
def test_it_reports_and_writes_a_config(write, capsys):
    fact, arguments = EXPECTED[write]
    assert main(["inspect", str(write())]) == 0
    printed = capsys.readouterr().out
    config = yaml.safe_load(printed.replace(f"{Path.cwd()}/", ""))
    assert fact in printed and config["model"]["class_path"].endswith("LanguageModel")
    assert config["data"]["init_args"].items() >= arguments.items()


@pytest.mark.parametrize("form", ["a.jsonl", "a.parquet"])
def test_captions_are_left_to_images(form, capsys):
    pictures = {f"{number}.png": encoded(picture(number)) for number in range(12)}
    if form == "a.jsonl":
        write_files(Path(), pictures)
        write_lines(Path(form), [{"image": name, "text": SENTENCES[0]} for name in pictures])
    else:
        pq.write_table(
            pa.table(
                {"image": [{"bytes": each, "path": name} for name, each in pictures.items()], "text": SENTENCES[:12]}
            ),
            form,
        )
    assert main(["inspect", form]) == 0
    assert "ImageDataModule" in capsys.readouterr().out
