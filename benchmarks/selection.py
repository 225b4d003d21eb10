"""What `balance`, `stratify` and `fold` cost, with millions of samples."""

import multiprocessing
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import image_data
from benchmarks.harness import Pass, compare, print_table
from feedline.datamodules import DatasetDataModule, LMDBDataModule

SAMPLES, CLASSES, RECORDS = 5_000_000, 1000, (50_000, 500_000)
CHOICES: dict[str, dict[str, Any]] = {
    "balance": {"balance": "label"},
    "stratify and fold": {"stratify": "label", "fold": (0, 5)},
    "All three": {"balance": "label", "stratify": "label", "fold": (0, 5)},
    "All three, by a field of texts": {"balance": "text", "stratify": "text", "fold": (0, 5)},
    "All three, and group_by with 50,000 groups": {
        **{"balance": "label", "stratify": "label", "fold": (0, 5)},
        "group_by": "speaker",
    },
}


def run(folder: Path) -> None:
    rows = []
    for name, options in CHOICES.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append([name, *pool.apply(_set_up, (options,))])
    print_table(f"Setting up {SAMPLES:,} samples of {CLASSES:,} classes", ["Options", "Time", "Peak memory"], rows)

    for count in RECORDS:
        one_pass = partial(_raw_pass, image_data.raw_database(folder, count))
        weights = np.where(np.random.default_rng(0).random(count) < 0.05, 19, 1)
        compare(
            f"{count:,} raw 3x32x32 records, weighted as to balance a 95:5 set",
            {"Weighted": partial(one_pass, weights=weights), "Unweighted": one_pass},
            count=lambda batch: len(batch[1]),
            check=partial(_check_share, weights),
            unit="images",
        )


def _raw_pass(path: Path, **options: Any) -> Pass:
    recipe = {"mean": image_data.MEAN, "std": image_data.STD, "pad": 4, "crop": 32, "mirror": True}
    data = LMDBDataModule(train=path, batch_size=256, num_workers=image_data.WORKERS, **recipe, **options)
    data.field("train", "label")  # parses each record, as `balance` does in setup, and as one weighted pass would not
    loader = data.train_dataloader()
    return lambda: ((batch["image"], batch["label"]) for batch in loader)


def _check_share(weights: np.ndarray, name: str, batch: Any) -> None:
    if ((weights[batch[1]] > 1).mean() > 0.3) != (name == "Weighted"):
        raise AssertionError(f"{name} draws the rare class at the wrong rate")


def _set_up(options: dict[str, Any]) -> list[str]:
    """The time of a process's first `setup`, and the memory of a second one, as tracing slows it."""
    # A spawned process would spawn its own workers too, which a user's program on Linux does not.
    multiprocessing.set_start_method("fork", force=True)
    random = np.random.default_rng(0)
    labels = (random.random(SAMPLES) ** 3 * CLASSES).astype(np.int64)
    texts = np.array([f"class {number}" for number in range(CLASSES)], object)[labels]
    fields = {"label": labels, "text": texts, "speaker": random.integers(50_000, size=SAMPLES)}
    start = time.perf_counter()
    DatasetDataModule(train=range(SAMPLES), fields=fields, **options).setup("fit")
    seconds = time.perf_counter() - start
    tracemalloc.start()
    DatasetDataModule(train=range(SAMPLES), fields=fields, **options).setup("fit")
    return [f"{seconds:.1f} s", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB"]
