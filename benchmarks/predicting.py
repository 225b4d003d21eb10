"""Memory while `feedline predict` writes a million rows."""

import contextlib
import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks import usage
from benchmarks.harness import print_table
from feedline.cli import main
from feedline.datamodules.images.convert.writer import Sample, write_lmdb

SAMPLES = 1_000_000
_CLASSES, _SIDE, _BATCH = 100, 8, 500


class Linear(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(_SIDE**2, _CLASSES)

    def predict_step(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {"label": self.layer(batch["image"].flatten(1)).softmax(1)}


class Memory(Callback):
    """The memory of the process and its workers, after each twentieth of the samples and at the end."""

    def __init__(self) -> None:
        self.start = 0.0

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = time.perf_counter()

    def on_predict_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, number: int, *_: Any
    ) -> None:
        if (number + 1) % (SAMPLES // _BATCH // 20) == 0:
            _megabytes.append(usage.memory_bytes() / 1e6)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _megabytes.append(usage.memory_bytes() / 1e6)
        _seconds.append(time.perf_counter() - self.start)


_megabytes: list[float] = []
_seconds: list[float] = []


def run(folder: Path) -> None:
    source = folder / "million_lmdb"
    if not source.exists():
        pixels = np.random.default_rng(0).integers(0, 256, (1000, 1, _SIDE, _SIDE), np.uint8)
        write_lmdb(source, (Sample(pixels[number % 1000], 0) for number in range(SAMPLES)))
    rows = []
    for suffix in (".csv", ".jsonl", ".parquet", None):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(
                [suffix or "None: Lightning keeps the outputs", *pool.submit(_measure, source, suffix).result()]
            )
    header = ["--output", "Memory after 100,000", "Most after that", "Samples a second"]
    print_table(f"Predicting {SAMPLES:,} generated {_SIDE}x{_SIDE} images into {_CLASSES} classes", header, rows)


def _measure(source: Path, suffix: str | None) -> list[str]:
    flags = [f"--model={__name__}.Linear", "--data=ImageDataModule", f"--data.batch_size={_BATCH}", "--data.std=255"]
    flags += [f"--data.classes={[f'class {number}' for number in range(_CLASSES)]}"]
    flags += [f"--data.cache_dir={source.parent / 'packs'}", f"--trainer.callbacks={__name__}.Memory"]
    flags += ["--trainer.logger=false", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    flags += [f"--trainer.default_root_dir={source.parent / 'predictions'}", "--seed_everything=0"]
    if suffix:
        flags += [f"--output={source.parent / 'predictions' / f'million{suffix}'}", "--overwrite"]
    with contextlib.redirect_stdout(io.StringIO()):
        if main(["predict", str(source), *flags]):
            raise RuntimeError("feedline predict failed.")
    for kept in source.parent.glob("predictions/*.pt"):
        kept.unlink()
    return [f"{_megabytes[1]:,.0f} MB", f"{max(_megabytes[2:]):,.0f} MB", f"{SAMPLES / _seconds[0]:,.0f}"]
