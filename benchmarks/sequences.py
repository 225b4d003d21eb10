"""Padded speech batches, from generated clips as long as spoken digits."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Pass, compare
from benchmarks.startup import print_startup
from feedline import pad_collate
from feedline.datamodules import SequenceDataModule

COUNT, BATCH_SIZE = 900, 32


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    source = corpus(folder, COUNT)
    files = sorted(source.iterdir())
    clips = {file.stem: _read(file) for file in files}

    def check(name: str, batch: Any) -> None:
        for row, stem in enumerate(batch["name"]):
            real = batch["input"][row][batch["input_mask"][row]]
            if not torch.equal(real, clips[stem]) or batch["input"][row, batch["input_length"][row] :].any():
                raise AssertionError(f"{name} gives other values for {stem}")

    def feedline() -> Pass:
        loader = _module(source, folder).train_dataloader()
        return lambda: loader

    compare(
        f"{COUNT} clips in random order, with lengths, masks and names; batch {BATCH_SIZE}; one thread",
        {
            "Feedline": feedline,
            "`pad_sequence` on tensors in memory": partial(_padded, files, list(clips.values()).__getitem__),
            "Reading each file, then `pad_sequence`": partial(_padded, files, lambda index: _read(files[index])),
        },
        count=lambda batch: len(batch["name"]),
        check=check,
    )

    tensors = list(clips.values())
    groups = [tensors[start : start + BATCH_SIZE] for start in range(0, COUNT, BATCH_SIZE)]
    collates = {"`pad_collate`": pad_collate, "`pad_sequence`": partial(pad_sequence, batch_first=True)}
    compare(
        "Padding alone",
        {name: lambda collate=collate: lambda: map(collate, groups) for name, collate in collates.items()},
        count=len,
        check=lambda _, batch: torch.testing.assert_close(batch, pad_sequence(groups[1], True), rtol=0, atol=0),
    )

    sizes = {f"{count:,} clips": partial(_module, corpus(folder, count), folder) for count in (COUNT, 10 * COUNT)}
    print_startup("Sequences: starting up", sizes, folder)


def _module(corpus: Path, folder: Path) -> SequenceDataModule:
    return SequenceDataModule(train=corpus, batch_size=BATCH_SIZE, num_workers=0, cache_dir=folder / "packs")


def corpus(folder: Path, count: int) -> Path:
    corpus, random = folder / f"clips_{count}", np.random.default_rng(0)
    if not corpus.exists():
        corpus.mkdir()
        for number, length in enumerate(random.lognormal(np.log(3370), 0.32, count).clip(1148, 10_504).astype(int)):
            soundfile.write(corpus / f"{number}.wav", random.integers(-9999, 9999, length, np.int16), 8000)
    return corpus


def _read(file: Path) -> torch.Tensor:
    return torch.from_numpy(soundfile.read(file, dtype="float32", always_2d=True)[0])


def _padded(files: list[Path], load: Callable[[int], torch.Tensor]) -> Pass:
    names = [file.stem for file in files]

    def one_pass() -> Iterator[Any]:
        for indices in torch.randperm(len(files)).split(BATCH_SIZE):
            chosen = indices.tolist()
            clips = [load(index) for index in chosen]
            lengths = torch.tensor([len(clip) for clip in clips])
            padded = pad_sequence(clips, batch_first=True)
            # NumPy makes this mask several times faster than torch.
            mask = torch.from_numpy(
                np.arange(padded.shape[1], dtype=np.int16) < lengths.numpy().astype(np.int16)[:, None]
            )
            yield {
                "index": indices,
                "input": padded,
                "input_length": lengths,
                "input_mask": mask,
                "name": [names[n] for n in chosen],
            }

    return one_pass
