"""Records a release: `python tests/released/record.py NEW_FOLDER`, with that release's checkout installed."""

import gzip
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Callback

sys.path.insert(0, str(Path(__file__).parents[1]))

import feedline
from feedline.cli import main
from feedline.testing.probe import quiet_trainer
from support.manual import read_manual
from support.released import LAST_STEP, SAVED_STEP, Keeper
from support.released_data import write_data
from support.released_v2 import COMMANDS, RUNS, as_json, evaluation_of


class SaveMidEpoch(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == SAVED_STEP:
            assert SAVED_STEP < trainer.num_training_batches < LAST_STEP, self.path
            trainer.save_checkpoint(self.path)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def record_run(run, release):
    """Saves the run's checkpoint, and returns what followed it."""
    trainer = quiet_trainer(max_steps=LAST_STEP, callbacks=[SaveMidEpoch(release / f"checkpoints/{run}.ckpt")])
    model, data = Keeper(), RUNS[run]()
    trainer.fit(model, data)
    return {"train": as_json(model.batches[SAVED_STEP:])} | evaluation_of(data)


def record_command(name, folder):
    """Keeps the config that `feedline fit` saved, and its checkpoints from the middle of an epoch and from the end."""
    saver = {"dirpath": "checkpoints", "filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1}
    trainer = {"max_steps": LAST_STEP, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    trainer["callbacks"] = [{"class_path": "ModelCheckpoint", "init_args": saver}]
    common = ["--model=feedline.testing.probe.Probe", f"--trainer={json.dumps(trainer)}", "--seed_everything=3"]
    assert main(["fit", *common, *COMMANDS[name], "--data.batch_size=3", "--data.num_workers=0"]) == 0
    folder.mkdir(parents=True)
    shutil.move(next(Path().rglob("config.yaml")), folder / "config.yaml")
    for step in (SAVED_STEP, LAST_STEP):
        shutil.move(f"checkpoints/step={step}.ckpt", folder)
    shutil.rmtree("checkpoints")


if __name__ == "__main__":
    release = Path(sys.argv[1]).absolute()
    release.mkdir()
    manual = read_manual(Path(feedline.__file__).parents[1])
    (release / "manual.json").write_text(json.dumps(manual, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = cache
        os.chdir(folder)
        torch.manual_seed(0)
        write_data()
        with tarfile.open(release / "data.tar.gz", "w:gz") as archive:
            archive.add(".", filter=without_owner)
        recorded = {run: record_run(run, release) for run in RUNS}
        (release / "batches.json.gz").write_bytes(gzip.compress(json.dumps(recorded).encode(), mtime=0))
        for name in COMMANDS:
            record_command(name, release / "commands" / name)
