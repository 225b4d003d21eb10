"""Records what a release promises: `python tests/released/record.py NEW_FOLDER`, with that release installed."""

import importlib
import inspect
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from lightning.pytorch import Callback
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from feedline import Draws, Ragged
from feedline.cli import main
from feedline.datamodules import Feature
from feedline.datamodules.scenes import generate_configurations, generate_scenes, write_scenes
from support import released
from support.episodes import write_root
from support.lmdbs import random_images, write_datums

PACKAGES = ["", ".callbacks", ".datamodules", ".testing"]
PACKAGES += [f".datamodules.{source}" for source in ("combined", "episodes", "scenes")]
EXAMPLES = ["automaton", "classifier", "policy", "predictor", "relations", "self_classifier", "spoken_digits"]
WHOLE_MODULES = ["cli", "errors", "media", "metrics", *(f"examples.{name}" for name in EXAMPLES)]
OTHERS = ["datamodules.voxels.preview.render_cells"]


def write_data():
    random = np.random.default_rng(0)
    for name, count in (("raw", 16), ("cifar10_train_lmdb", 10)):
        write_datums(Path(name), random_images(count, (3, 4, 4), seed=count))
    with tempfile.TemporaryDirectory() as pictures:
        for number, image in enumerate(random_images(10, (4, 4, 3))):
            (folder := Path(pictures, ["cat", "dog"][number % 2])).mkdir(exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")
        main(["convert", pictures, "converted", "--encoded"])

    for folder in ("audio", "frames", "shapes"):
        os.mkdir(folder)
    names = [f"{'ab'[number % 2]}{number}" for number in range(10)]
    for name, frames in zip(names, random.integers(5, 20, 10), strict=True):
        soundfile.write(f"audio/{name}.wav", random.uniform(-1, 1, 4 * frames), 8000)
        np.save(f"frames/{name}.npy", random.normal(3, 2, (frames, 2)))
        random.uniform(-100, 300, frames).clip(0).astype("<f4").tofile(f"frames/{name}.f0")
        np.savetxt(f"shapes/{name}.xyz", random.uniform(-1, 1, (frames, 3)), "%.3f")
    Path("names.txt").write_text("".join(f"{name}\n" for name in names))
    Path("labels.csv").write_text("".join(f"{name},{'yes' if 'a' in name else 'no'}\n" for name in names))
    np.save("grids.npy", random.random((12, 4, 4, 4)) < 0.2)

    write_scenes("scenes.txt", generate_scenes("select", 10))
    write_scenes("configurations.txt", generate_configurations(1, 2, 2))
    write_root(Path("episodes"), [1, 3, 2, 1, 3, 1, 2, 1], size=(2, 4))
    Path("episodes/instructions.pkl").write_bytes(pickle.dumps({"task": {0: torch.arange(12.0).view(3, 2, 2)}}))


def record_run(run):
    class Save(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == released.SAVED_STEP:
                assert released.SAVED_STEP < trainer.num_training_batches <= released.LAST_STEP, run
                trainer.save_checkpoint(f"../{run}.ckpt")

    torch.manual_seed(0)
    torch.save(released.fit(run, Save())[released.SAVED_STEP :], f"../{run}.batches.pt")


def public_names():
    """For each path that a program may import: its parameters, and those of a class's public methods."""
    found = {}
    for package in (importlib.import_module(f"feedline{name}") for name in PACKAGES):
        found |= {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    for module in (importlib.import_module(f"feedline.{name}") for name in WHOLE_MODULES):
        own = (each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__)
        found |= {f"{module.__name__}.{each.__name__}": each for each in own if not each.__name__.startswith("_")}
    for module, _, name in (f"feedline.{path}".rpartition(".") for path in OTHERS):
        found[f"{module}.{name}"] = getattr(importlib.import_module(module), name)

    described = {}
    for path, thing in sorted(found.items()):
        home = f"{thing.__module__}.{thing.__name__}"
        entry = described.setdefault(home, {"paths": [], "parameters": None, "members": {}})
        entry["paths"].append(path)
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            entry["parameters"] = released.parameters_of(thing)
        for name in vars(thing) if inspect.isclass(thing) else ():
            if not name.startswith("_"):
                member = getattr(thing, name)
                entry["members"][name] = released.parameters_of(member) if inspect.isroutine(member) else None
    return described


if __name__ == "__main__":
    (data := Path(sys.argv[1], "data")).mkdir(parents=True)
    os.chdir(data)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        write_data()
        for run in released.RUNS:
            record_run(run)
    lines = (f"{json.dumps(home)}: {json.dumps(entry)}" for home, entry in public_names().items())
    Path("../names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    objects = [Ragged(torch.arange(3), [1, 2]), Draws(7, 2, np.arange(6)), Feature("wav", ".wav", dim=2)]
    Path("../objects.pickle").write_bytes(pickle.dumps([*objects, generate_scenes("count", 2)]))
