"""A mixture in a config, from training to a table of predictions."""

from pathlib import Path

import pytest
import torch
import yaml

from feedline.cli import main
from feedline.datamodules import CombinedDataModule
from feedline.testing.probe import sample_ids
from support.pictures import class_files, write_files

pytestmark = pytest.mark.filterwarnings("ignore:No seed found")


def test_named_modules_and_their_shares_come_from_yaml_and_from_the_checkpoint():
    modules = {}
    for name in ("no", "2024"):  # which YAML would take for a Boolean and a number, unless they are written as text
        write_files(Path(f"set {name}"), class_files())
        arguments = {"train": f"set {name}", "val_fraction": 0.2, "stratify": "label", "resize": 8, "mean": "compute"}
        modules[name] = {"class_path": "ImageDataModule", "init_args": arguments}
    arguments = {"modules": modules, "mix": {"2024": 1, "no": 3}, "batch_size": 4, "num_workers": 0}
    trainer = {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "runs"}}
    data = {"class_path": "CombinedDataModule", "init_args": arguments}
    config = {"model": "feedline.testing.probe.Probe", "data": data, "trainer": trainer}
    Path("fit.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    assert main(["fit", "--config=fit.yaml", "--resume=mixed"]) == 0
    assert main(["fit", "--config=fit.yaml", "--resume=mixed", "--trainer.max_steps=4"]) == 0
    checkpoint = max(Path("runs").rglob("*.ckpt"), key=lambda path: torch.load(path)["global_step"])
    assert torch.load(checkpoint)["global_step"] == 4

    loaded = CombinedDataModule.load_from_checkpoint(checkpoint)
    assert loaded.shares == {"no": 0.75, "2024": 0.25}
    assert sorted(source for source, _ in sample_ids(next(iter(loaded.train_dataloader())))) == [0, 0, 0, 1]
