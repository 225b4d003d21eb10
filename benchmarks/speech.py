"""LibriSpeech's FLAC files decoded for each batch, beside lhotse and the decoder alone."""

import shutil
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import Pass, compare
from benchmarks.image_data import WORKERS, split_over_processes
from benchmarks.real_data import real_files
from feedline.datamodules import SequenceDataModule

COUNT, BATCH_SIZE, RATE = 768, 16, 16_000


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    root = corpus(folder)
    for rate in (RATE, 8000):
        contenders = {"Feedline": partial(_feedline, root, rate), "lhotse": partial(_lhotse, root, rate)}
        if rate == RATE:
            contenders["Feedline, `pack=True`"] = partial(_feedline, root, rate, pack=True)
            contenders["Limit: `soundfile.read` alone"] = partial(_decoding, root)
        compare(
            f"{COUNT} utterances at {rate:,} Hz, in random order; batch {BATCH_SIZE}; {WORKERS} workers",
            contenders,
            count=lambda batch, rate=rate: int(sum(batch[1])) / rate,
            check=partial(_check, rate),
            unit="seconds",
            rounds=5,
            forget=partial(shutil.rmtree, folder / "cache", ignore_errors=True),
        )


@cache
def utterances() -> list[tuple[Path, str, int]]:
    files = real_files("speech-corpora/LibriSpeech/**/*.flac", "some of LibriSpeech")
    transcripts = real_files("speech-corpora/LibriSpeech/**/*.trans.txt", "its transcripts")
    texts = dict(line.split(" ", 1) for each in transcripts for line in each.read_text().splitlines())
    return [(file, texts[file.stem], soundfile.info(file).frames) for file in files]


def corpus(folder: Path) -> Path:
    """The real files, copied byte for byte."""
    root = folder.absolute() / "librispeech/1/1"
    if not root.exists():
        root.mkdir(parents=True)
        copies = [(f"1-1-{number:04}", *utterances()[number % len(utterances())]) for number in range(COUNT)]
        for name, file, *_ in copies:
            (root / f"{name}.flac").write_bytes(file.read_bytes())
        (root / "1-1.trans.txt").write_text("".join(f"{name} {text}\n" for name, _, text, _ in copies))
    return root


def module(source: Path, rate: int, cache_dir: Path, **options: Any) -> SequenceDataModule:
    options = {"pack": False, "batch_size": BATCH_SIZE, "num_workers": WORKERS, "cache_dir": cache_dir} | options
    return SequenceDataModule(train=source, sample_rate=rate, **options)


def _feedline(root: Path, rate: int, pack: bool = False) -> Pass:
    loader = module(root, rate, root.parents[2] / "cache", pack=pack).train_dataloader()
    return lambda: ((batch["input"][..., 0], batch["input_length"], batch["text"]) for batch in loader)


def lhotse_cuts(root: Path) -> Any:
    from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

    texts = dict(line.split(" ", 1) for line in (root / "1-1.trans.txt").read_text().splitlines())
    recordings = RecordingSet.from_recordings(map(Recording.from_file, sorted(root.glob("*.flac"))))
    supervisions = (SupervisionSegment(each.id, each.id, 0, each.duration, text=texts[each.id]) for each in recordings)
    return CutSet.from_manifests(recordings, SupervisionSet.from_segments(supervisions))


def _lhotse(root: Path, rate: int) -> Pass:
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset, SimpleCutSampler

    cuts = lhotse_cuts(root)
    cuts = (cuts if rate == RATE else cuts.resample(rate)).to_eager()
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    sampler = SimpleCutSampler(cuts, max_cuts=BATCH_SIZE, shuffle=True)
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=WORKERS, persistent_workers=True)

    def one_pass() -> Iterator[Any]:
        for batch in loader:
            yield batch["inputs"], batch["supervisions"]["num_samples"], batch["supervisions"]["text"]

    return one_pass


def _decoding(root: Path) -> Pass:
    def decode(files: list[Path]) -> Any:
        return None, [len(soundfile.read(file, dtype="float32")[0]) for file in files]

    files = sorted(root.glob("*.flac"))
    return split_over_processes([files[start : start + BATCH_SIZE] for start in range(0, COUNT, BATCH_SIZE)], decode)


def _check(rate: int, name: str, batch: Any) -> None:
    files = {text: file for file, text, _ in utterances()}
    for values, length, text in () if name.startswith("Limit") else zip(*batch, strict=True):
        stored = soundfile.read(files[text], dtype="float32")[0][:: RATE // rate]
        if abs(length - len(stored)) > 1 or np.corrcoef(values[: length - 1], stored[: length - 1])[0, 1] < 0.8:
            raise AssertionError(f"{name} gives other values for {text!r}")
