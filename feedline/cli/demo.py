"""`feedline demo`: real data, an LMDB, LightningCLI and W&B, all offline."""

import argparse
import os
from pathlib import Path
from typing import cast

import numpy as np
import wandb
from lightning.pytorch.loggers import WandbLogger

from feedline.cli import trainer
from feedline.datamodules.images.convert.writer import Sample, write_lmdb
from feedline.util.extras import import_extra
from feedline.util.run_folder import run_folder

_FOLDER = Path("runs", "digits")  # as in configs/digits.yaml
_TEST_SAMPLES = 360


def run(command: str, arguments: list[str]) -> None:
    description = f"Write scikit-learn's handwritten digits to LMDBs under {_FOLDER}, then train and test."
    argparse.ArgumentParser(prog=f"feedline {command}", description=description).parse_args(arguments)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    write_digits()

    cli = trainer.run_command("fit", ["--config", "digits", "--trainer.enable_model_summary=false"])
    (scores,) = cli.trainer.test(cli.model, datamodule=cli.datamodule, verbose=False)
    wandb_folder = Path(cast(WandbLogger, cli.trainer.logger).experiment.dir).parent
    wandb.finish()
    print(f"\nAccuracy on {_TEST_SAMPLES} held-out digits: {scores['test/accuracy']:.1%}")
    print(f"Results: {run_folder(cli.trainer)}")
    print(f"W&B run: {os.path.relpath(wandb_folder)} (upload it with `wandb sync`)")


def write_digits() -> None:
    digits = import_extra("sklearn.datasets", extra="demo").load_digits()
    pixels = np.round(digits.images[:, None] * 255 / 16).astype(np.uint8)
    order = np.random.RandomState(0).permutation(len(pixels))
    for name, members in (("train_lmdb", order[_TEST_SAMPLES:]), ("test_lmdb", order[:_TEST_SAMPLES])):
        if not (_FOLDER / name).exists():
            write_lmdb(_FOLDER / name, (Sample(pixels[index], int(digits.target[index])) for index in members))
