"""Runs of release 0.2 whose samples a corrected rule changes, and the arguments that the changelog gives for each.

`python corrected_runs.py FOLDER`, with that release installed, records them.
"""

import json
import os
import sys
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np

from feedline.datamodules import ImageDataModule, SequenceDataModule, TrajectoryDataModule
from support import corpora, trajectories
from support.corpora import lines
from support.pictures import encoded, table_bytes, tar_bytes, write_files

RUNS = {
    "speech root": ("splits", SequenceDataModule, {"train": "corpus"}, {"splits": {"train": None}}),
    "split in each class": ("splits", ImageDataModule, {"train": "classes"}, {"splits": {"train": None}}),
    "pattern": ("splits", ImageDataModule, {"train": "shards/*.tar"}, {"splits": {"train": None}}),
    "masks": (
        "splits",
        TrajectoryDataModule,
        {"train": "robot/demos.hdf5", "val": "robot/demos.hdf5"},
        {"splits": {"train": None, "val": None}},
    ),
    "folder in training": ("overlap", ImageDataModule, {"train": "pets", "val": "pets/cat"}, {"val": None}),
    "captions": ("copies", ImageDataModule, {"train": "pets/five.csv", "val_fraction": 0.25}, {"group_by": False}),
    "AVIF": ("unread data", ImageDataModule, {"train": "phone"}, {"train": "phone/*/*.png"}),
    "Flickr": ("tables", ImageDataModule, {"train": "flickr"}, {"train": "flickr/*.png"}),
    "commas": (
        "several labels",
        ImageDataModule,
        {"train": "pets/commas.csv"},
        {"classes": ["Bark,Dog", "Dog", "Dog,Bark"]},
    ),
    "NA": ("missing labels", ImageDataModule, {"train": "pets/na.csv", "on_error": "skip"}, {"classes": ["NA", "a"]}),
    "minus one": (
        "missing labels",
        ImageDataModule,
        {"train": "some.parquet", "on_error": "skip"},
        {"unknown_classes": "unlabelled"},
    ),
    "NeMo": ("rejected lines", SequenceDataModule, {"train": "nemo.json"}, {"columns": {"_skipme": None}}),
    "dots": ("dotted names", ImageDataModule, {"train": "dots.tar"}, {"columns": {"image": "rgb.png"}}),
}
"""Each run's rule, module and arguments, and the changes that choose its old samples."""


def module(run, **changes):
    return RUNS[run][1](**RUNS[run][2] | changes, batch_size=2, seed=5, num_workers=0)


def next_batches(loader, count=3):
    return [{key: batch[key].tolist() for key in ("index", "label") if key in batch} for batch in islice(loader, count)]


def _write_data():
    def picture(number, kind="PNG"):
        return encoded(np.full((4, 4, 3), number, np.uint8), kind)

    pets = [f"{['cat', 'dog'][n % 2]}/{n}.png" for n in range(12)]
    clips = [f"corpus/{['train', 'dev', 'test'][n % 3]}/{n}.wav" for n in range(12)]
    files = {name: corpora.encoded(np.full(8, n, np.int16)) for n, name in enumerate(clips)}
    for n, name in enumerate(pets):
        files |= {f"pets/{name}": picture(n), f"phone/{name}": picture(n), f"flickr/{n:02}.png": picture(n)}
        files[f"classes/{n % 2}/{['train', 'test'][n // 8]}/{n}.png"] = picture(n)
    for split in ("train", "val"):
        files[f"shards/{split}.tar"] = tar_bytes({f"{split}{n}.png": picture(n) for n in range(6)})
    cells = {"image": [{"bytes": picture(n), "path": f"{n}.png"} for n in range(12)], "label": [0, 1, -1] * 4}
    files |= {
        "phone/cat/new.avif": picture(99, "AVIF"),
        "flickr/captions.txt": lines(["image,caption", *(f"{n % 12:02}.png,text {n}" for n in range(24))]),
        "pets/five.csv": lines(["file,text", *(f"{pets[n % 12]},text {n}" for n in range(60))]),
        "pets/commas.csv": lines(
            ["file,label", *(f'{name},"{["Dog,Bark", "Bark,Dog", "Dog"][n % 3]}"' for n, name in enumerate(pets))]
        ),
        "pets/na.csv": lines(["file,label", *(f"{name},{['a', 'NA'][n % 2]}" for n, name in enumerate(pets))]),
        "some.parquet": table_bytes(cells, features={"label": {"_type": "ClassLabel", "names": ["a", "b"]}}),
        "nemo.json": lines({"audio_filepath": name, "_skipme": n == 3} for n, name in enumerate(clips)),
        "dots.tar": tar_bytes(
            {f"{n}.rgb.{end}": each for n in range(12) for end, each in (("png", picture(n)), ("cls", "1"))}
        ),
    }
    write_files(Path(), files)
    trajectories.write_robomimic(Path("robot"))


if __name__ == "__main__":
    release = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = cache
        os.chdir(folder)
        _write_data()
        with tarfile.open(release / "corrected.tar.gz", "w:gz") as archive:
            archive.add(".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
        recorded = {}
        for name in RUNS:
            data = module(name)
            batches = iter(data.train_dataloader())
            next(batches)
            recorded[name] = {"state": data.state_dict(), "batches": next_batches(batches)}
        (release / "corrected.json").write_text(json.dumps(recorded) + "\n")
