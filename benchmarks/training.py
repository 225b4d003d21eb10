"""Each example through a real Trainer, on a GPU if there is one: how long steps wait, and what loading costs them."""

import logging
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks import episodes, image_data, voxels
from benchmarks.harness import print_table
from feedline import DataModule
from feedline.callbacks import ReplayBuffer, SummarizeEvery
from feedline.datamodules import EpisodeDataModule, LMDBDataModule, SceneDataModule, SequenceDataModule
from feedline.datamodules.episodes import generate_episodes
from feedline.datamodules.scenes import generate_scenes
from feedline.delivery.tensors import map_tensors
from feedline.examples.automaton import Automaton
from feedline.examples.classifier import Classifier
from feedline.examples.policy import PointingPolicy
from feedline.examples.relations import RelationNetwork
from feedline.examples.spoken_digits import SpeechClassifier
from feedline.testing.probe import quiet_trainer

ROUNDS = 5
ON_GPU = torch.cuda.is_available()
STEPS = 200 if ON_GPU else 30


def run(folder: Path) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    rows = [[name, *_time_example(model, data)] for name, (model, data) in examples(folder).items()]
    header = ["Example", "A step", "Waiting for data", "Step time over that on ready-made batches"]
    print_table(
        f"Training on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}, with default workers", header, rows
    )


def _time_example(model: Callable[[], LightningModule], data: Callable[..., DataModule]) -> list[str]:
    replayed = model is Automaton
    steps, waits, slowdowns = [], [], []
    for _ in range(ROUNDS):
        seconds, waiting = _fit(model(), data(), replayed)
        steps.append(seconds)
        waits.append(waiting)
        if not replayed:  # the buffer has no ready-made batches
            ready_seconds, _ = _fit(model(), _ready(data()))
            slowdowns.append(seconds / ready_seconds)
    slowdown = f"{statistics.median(slowdowns):.2f}x" if slowdowns else ""
    return [f"{1000 * statistics.median(steps):.1f} ms", f"{statistics.median(waits):.1%}", slowdown]


def examples(folder: Path) -> dict[str, tuple[Callable[[], LightningModule], Callable[..., DataModule]]]:
    """The models and batch sizes of the shipped configs, on generated data."""
    images = {"train": image_data.raw_database(folder, 50_000), "mean": 128, "std": 64, "pad": 4, "crop": 32}
    images |= {"mirror": True, "batch_size": 128}
    clips, reach = _clips(folder, 9000), folder / "reach"
    if not reach.exists():
        generate_episodes(reach, 500)
    scenes, cache = generate_scenes("identification"), folder / "packs"
    cases: dict[str, Any] = {
        "Images": (_TenClasses, lambda: LMDBDataModule(**images)),
        "Speech": (
            SpeechClassifier,
            lambda: SequenceDataModule(train=clips, labels=r"(\d)$", bucket=True, cache_dir=cache),
        ),
        "Scenes": (RelationNetwork, lambda: SceneDataModule(train=scenes, batch_size=128)),
        "Episodes": (PointingPolicy, lambda: EpisodeDataModule(train=reach, batch_size=16, cache_dir=cache)),
        "Voxels, with replay": (Automaton, lambda: voxels.module(folder, 1000)),
    }
    if ON_GPU:
        cases["Images, streamed"] = _TenClasses, lambda: LMDBDataModule(**images, resident=False)
        large = partial(episodes.module, episodes.episode_root(folder, 10 * episodes.COUNT), num_workers=None)
        cases["Episodes of 128x128 pixels"] = PointingPolicy, large
        cases["Episodes of 128x128 pixels, streamed"] = PointingPolicy, partial(large, resident=False)
    return cases


class _TenClasses(Classifier):
    """The generated labels are record numbers."""

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return super().training_step(batch | {"label": batch["label"] % 10}, batch_idx)


def _ready(data: DataModule) -> list[Any]:
    """Batches that need no loading, which show whether workers take cores from the model."""
    device = "cuda" if ON_GPU else "cpu"
    batches = [map_tensors(lambda tensor: tensor.to(device), batch) for batch in islice(data.train_dataloader(), 20)]
    return batches * (3 * STEPS // len(batches))


def _fit(model: LightningModule, data: Any, replayed: bool = False) -> tuple[float, float]:
    """The seconds a step and the share spent waiting, over the second half of a run."""

    class Clock(Callback):
        def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
            if trainer.global_step % STEPS == 0:
                if ON_GPU:
                    torch.cuda.synchronize()
                times.append(time.perf_counter())

    times: list[float] = []
    callbacks = [SummarizeEvery(STEPS, verbose=False), Clock()]
    if replayed:
        callbacks.append(ReplayBuffer(256, max_phase=10))
    trainer = quiet_trainer(
        accelerator="auto", devices=1, max_steps=2 * STEPS, callbacks=callbacks, limit_val_batches=0
    )
    trainer.fit(
        model, data if isinstance(data, DataModule) else torch.utils.data.DataLoader(data, None, collate_fn=dict)
    )
    return (times[1] - times[0]) / STEPS, float(trainer.callback_metrics["summary/data_wait_share"])


def _clips(folder: Path, count: int) -> Path:
    """Noise, as long as spoken digits."""
    corpus, random = folder / f"clips_{count}", np.random.default_rng(0)
    if not corpus.exists():
        corpus.mkdir()
        for number, length in enumerate(random.lognormal(np.log(3370), 0.32, count).clip(1148, 10_504).astype(int)):
            soundfile.write(corpus / f"{number}.wav", random.integers(-9999, 9999, length, np.int16), 8000)
    return corpus
