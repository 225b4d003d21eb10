"""Rows of tokens beside `datasets` on its own tokenised copy, and the opening of a billion tokens."""

import json
import multiprocessing
import shutil
import struct
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks import startup
from benchmarks.harness import Pass, compare, print_table
from benchmarks.real_data import real_files
from feedline.datamodules import TextDataModule
from feedline.tokenizers import load_tokenizer

TOKENIZER, END = "openai-community/gpt2", 50256
LENGTH, BATCH_SIZE = 1024, 32
COPIES, PARAGRAPHS_A_DOCUMENT = 20, 20
TOKENISING_PROCESSES = 2


def run(folder: Path) -> None:
    [book] = real_files("text/input.txt", "nanoGPT's Shakespeare")
    paragraphs = book.read_text().split("\n\n")
    starts = range(0, len(paragraphs), PARAGRAPHS_A_DOCUMENT)
    documents = ["\n\n".join(paragraphs[start : start + PARAGRAPHS_A_DOCUMENT]) for start in starts]
    ids = [[*each, END] for each in load_tokenizer(TOKENIZER)(documents)["input_ids"]]
    compare_rows(folder, documents, ids)
    open_token_files(folder, ids)


def compare_rows(folder: Path, documents: list[str], ids: list[list[int]]) -> None:
    corpus, copies = folder / "corpus.jsonl", folder / "tokenised"
    corpus.write_text("".join(json.dumps({"text": each}) + "\n" for each in documents) * COPIES)
    tokens = np.tile(np.concatenate(ids), 2).astype(np.uint16).tobytes()

    def check(name: str, batch: dict[str, Any]) -> None:
        rows = batch["input_ids"]
        assert rows.dtype == torch.int64 and rows.shape == (BATCH_SIZE, LENGTH), name
        assert sum(row.numpy().astype(np.uint16).tobytes() in tokens for row in rows) >= BATCH_SIZE - 1, name
        if "labels" in batch:
            assert torch.equal(batch["labels"], rows.where(batch["position_ids"] > 0, -100)), name

    for workers in (0, 2):
        contenders = {
            "Feedline": partial(_feedline, corpus, copies, workers),
            "`datasets` through Arrow": partial(_arrow_batches, corpus, copies, workers, _whole_batch),
            "`datasets` through Arrow, ids alone": partial(_arrow_batches, corpus, copies, workers, _ids_alone),
            "`datasets` with_format('torch'), ids alone": partial(_torch_rows, corpus, copies, workers),
        }
        compare(
            f"{COPIES * sum(map(len, ids)):,} tokens in rows of {LENGTH:,}, {workers} workers",
            contenders,
            count=lambda batch: len(batch["input_ids"]),
            check=check,
            unit="rows",
            forget=partial(shutil.rmtree, copies, ignore_errors=True) if workers else None,
        )


def _feedline(corpus: Path, copies: Path, workers: int) -> Pass:
    data = TextDataModule(
        train=corpus, tokenizer=TOKENIZER, length=LENGTH, batch_size=BATCH_SIZE, num_workers=workers, cache_dir=copies
    )
    loader = data.train_dataloader()
    return lambda: loader


def _tokenised(corpus: Path, copies: Path) -> Any:
    """The copy that transformers' run_clm.py makes, but in one pass, and with the ids alone, as narrow as they fit."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(TOKENIZER)

    def rows_of(batch: dict[str, list[str]]) -> dict[str, Any]:
        ids = list(chain.from_iterable([*each, END] for each in tokenizer(batch["text"])["input_ids"]))
        return {"input_ids": [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    texts = datasets.Dataset.from_json(str(corpus), cache_dir=str(copies / "datasets"))
    features = datasets.Features({"input_ids": datasets.List(datasets.Value("uint16"), LENGTH)})
    return texts.map(rows_of, batched=True, remove_columns=["text"], features=features, num_proc=TOKENISING_PROCESSES)


def _torch_rows(corpus: Path, copies: Path, workers: int) -> Pass:
    rows = _tokenised(corpus, copies).with_format("torch", dtype=torch.int64)
    loader = DataLoader(rows, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    return lambda: loader


def _arrow_batches(corpus: Path, copies: Path, workers: int, finish: Callable[[Any], Any]) -> Pass:
    """The quickest way through `datasets`, which converts no row apart."""
    rows = _tokenised(corpus, copies).with_format("arrow")
    sampler = BatchSampler(RandomSampler(rows), BATCH_SIZE, drop_last=False)
    loader = DataLoader(
        rows, None, sampler=sampler, collate_fn=finish, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: loader


def _ids_alone(table: Any) -> dict[str, torch.Tensor]:
    """A batch of ids, for a model that takes them as their own labels and attends across documents."""
    ids = table["input_ids"].combine_chunks().flatten().to_numpy()
    return {"input_ids": torch.from_numpy(ids.astype(np.int64).reshape(-1, LENGTH))}


def _whole_batch(table: Any) -> dict[str, torch.Tensor]:
    """A batch with Feedline's labels and positions."""
    ids = _ids_alone(table)["input_ids"].numpy()
    is_first = np.ones(ids.shape, bool)
    is_first[:, 1:] = ids[:, :-1] == END
    firsts = np.flatnonzero(is_first)
    positions = np.arange(ids.size) - np.repeat(firsts, np.diff(firsts, append=ids.size))
    labels = ids.copy()
    labels.flat[firsts] = -100
    batch = {"input_ids": ids, "labels": labels, "position_ids": positions.reshape(ids.shape)}
    return {key: torch.from_numpy(values) for key, values in batch.items()}


def open_token_files(folder: Path, ids: list[list[int]]) -> None:
    cases = {}
    for count in (10**8, 10**9):
        file = _token_file(folder, ids, count)
        cases[f"{count:,}, nanoGPT's"] = {"train": file.with_name("bare.bin"), "token_dtype": "uint16"}
        cases[f"{count:,}, Megatron's"] = {"train": file}
    rows = []
    for name, options in cases.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append([name, *pool.apply(_measure, (options, ids[0], folder))])
    header = ["Tokens", "Setup to first batch", "Rows a second", "Peak memory added"]
    print_table("Token files, read in place", header, rows)


def _token_file(folder: Path, ids: list[list[int]], count: int) -> Path:
    """The documents over and over, with Megatron's index, and without it as bare.bin."""
    file = folder / f"tokens_{count}" / "indexed.bin"
    if file.exists():
        return file
    file.parent.mkdir()
    tokens = np.concatenate(ids).astype("<u2")
    copies = -(-count // len(tokens))
    with file.open("wb") as stream:
        stream.writelines([tokens.tobytes()] * copies)
    file.with_name("bare.bin").hardlink_to(file)
    lengths = np.tile([len(each) for each in ids], copies)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1)
    arrays = (lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1))
    file.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    return file


def _measure(options: dict[str, Any], document: list[int], folder: Path) -> list[str]:
    """One document goes first, so that the imports and kernels are loaded. Loading the tokenizer is timed."""
    make = partial(TextDataModule, tokenizer=TOKENIZER, length=LENGTH, batch_size=BATCH_SIZE)
    np.array(document, "<u2").tofile(folder / "one.bin")
    next(iter(make(train=folder / "one.bin", token_dtype="uint16").train_dataloader()))
    return startup.measure(partial(make, **options))
