"""A recogniser's whole recipe, beside lhotse's on-the-fly pipeline: speeds, noise, fbank and SpecAugment."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import Pass, compare
from benchmarks.image_data import WORKERS
from benchmarks.speech import COUNT, RATE, corpus, lhotse_cuts, utterances
from feedline.datamodules import AddNoise, LogMel, SequenceDataModule, SpecAugment

BATCH_SECONDS, BINS, FRAMES_A_SECOND = 200, 80, 100
SPEEDS = (0.9, 1.0, 1.1)
SNR, NOISY_SHARE = (10, 20), 0.5


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    sources = corpus(folder), babble(folder)
    compare(
        f"{COUNT} utterances with speeds, noise, fbank and SpecAugment; batch {BATCH_SECONDS} s; {WORKERS} workers",
        {
            "Feedline": partial(_feedline, *sources, pack=False),
            "lhotse": partial(_lhotse, *sources),
            "Feedline, `pack=True`": partial(_feedline, *sources, pack=True),
        },
        count=lambda batch: int(batch[1].sum()) // FRAMES_A_SECOND,
        check=_check,
        unit="seconds",
    )


def babble(folder: Path) -> Path:
    """The real utterances as noise, in 16-bit WAV as MUSAN has it."""
    root = folder.absolute() / "babble"
    if not root.exists():
        root.mkdir()
        for file, *_ in utterances():
            soundfile.write(root / f"{file.stem}.wav", *soundfile.read(file, dtype="int16"))
    return root


def _feedline(root: Path, noises: Path, *, pack: bool, workers: int = WORKERS) -> Pass:
    data = SequenceDataModule(
        train=root,
        speeds=SPEEDS,
        frontend=LogMel(BINS, snip_edges=False, top_hz=7600),
        augment=[AddNoise(noises, SNR, NOISY_SHARE), SpecAugment()],
        max_batch_seconds=BATCH_SECONDS,
        pack=pack,
        num_workers=workers,
        cache_dir=noises.parent / "cache",
    )
    loader = data.train_dataloader()
    return lambda: ((batch["input"], batch["input_length"], batch["text"]) for batch in loader)


def _lhotse(root: Path, noises: Path, workers: int = WORKERS) -> Pass:
    """lhotse with buckets, and with no noise in the padding, as both save it work."""
    from lhotse import CutSet, Fbank, FbankConfig, Recording, dataset

    sounds = CutSet.from_cuts(Recording.from_file(file).to_cut() for file in sorted(noises.glob("*.wav")))
    samples = dataset.K2SpeechRecognitionDataset(
        cut_transforms=[
            dataset.PerturbSpeed([speed for speed in SPEEDS if speed != 1], p=2 / 3),
            dataset.CutMix(sounds, snr=SNR, p=NOISY_SHARE, pad_to_longest=False),
        ],
        input_strategy=dataset.OnTheFlyFeatures(Fbank(FbankConfig(num_mel_bins=BINS))),
        input_transforms=[dataset.SpecAugment()],
    )
    sampler = dataset.DynamicBucketingSampler(lhotse_cuts(root), max_duration=BATCH_SECONDS, shuffle=True)
    loader = DataLoader(samples, sampler=sampler, batch_size=None, num_workers=workers, persistent_workers=workers > 0)

    def one_pass() -> Iterator[Any]:
        for batch in loader:
            yield batch["inputs"], batch["supervisions"]["num_frames"], batch["supervisions"]["text"]

    return one_pass


def _check(name: str, batch: Any) -> None:
    features, lengths, texts = batch
    stored = {text: samples / RATE * FRAMES_A_SECOND for _, text, samples in utterances()}
    masked = 0
    for values, length, text in zip(features, lengths.tolist(), texts, strict=True):
        frames = values[:length]
        has_a_speed = any(abs(stored[text] / speed - length) < 2 for speed in SPEEDS)
        if not has_a_speed or frames.shape[1] != BINS or not -16 < frames.mean() < 0:
            raise AssertionError(f"{name} gives other features for {text!r}")
        masked += bool((frames.std(0) < 1e-4).any())
    if not masked:
        raise AssertionError(f"{name} masks no bins")
