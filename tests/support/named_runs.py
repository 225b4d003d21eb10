"""A short named run on pictures, and its predictions."""

from pathlib import Path

import numpy as np
import yaml

from feedline.cli import main
from support.pictures import class_files, encoded, write_files
from support.predictions import read_rows

NEW = {f"new/{name}.png": encoded(np.full((9, 9, 3), 10 * n, np.uint8)) for n, name in enumerate("abc")}
IMAGES = {"train": "pictures", "val_fraction": 0.2, "stratify": "label", "resize": 8, "mean": 5, "std": 5}


def fit(*flags, name="first", callbacks=(), data=None):
    """Five steps, of which the second has the lowest score and the first the highest."""
    write_files(Path("pictures"), class_files())
    write_files(Path(), NEW)
    trainer = {"max_steps": 5, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    trainer |= {"num_sanity_val_steps": 0, "callbacks": list(callbacks)}
    trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "runs", "name": "project"}}
    data = data or {"class_path": "ImageDataModule", "init_args": IMAGES | {"num_workers": 0}}
    config = {"model": "support.predictions.Counter", "data": data, "trainer": trainer}
    Path("fit.yaml").write_text(yaml.safe_dump(config))
    return main(["fit", "--config=fit.yaml", f"--resume={name}", *flags])


def predicted(*arguments):
    assert main(["predict", *arguments, "--output", "out.jsonl", "--overwrite"]) == 0
    return read_rows("out.jsonl")
