"""Workers start in whatever state a training program is."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from feedline.delivery import worker_count
from support.pictures import encoded, picture, write_files

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")

SCRIPT = """
import multiprocessing, os, threading
import albumentations, cv2, fsspec.asyn, h5py, numpy, torch, wandb
from feedline.datamodules import DatasetDataModule, ImageDataModule
from feedline.testing import plain

multiprocessing.set_start_method("spawn")
torch.set_num_threads(4), cv2.setNumThreads(4), fsspec.asyn.get_loop()
run, trainer = wandb.init(), os.getpid()
with h5py.File("a.h5", "w") as file:
    file["table"] = numpy.arange(9)

def look_up():
    with h5py.File("a.h5") as file:
        return int(file["table"][3])

def keep_reading():
    while threading.main_thread().is_alive():
        look_up()

def transform(batch):
    assert os.getpid() == trainer or cv2.getNumThreads() == 1
    large = numpy.ones((900, 900, 3), numpy.uint8)
    print(cv2.GaussianBlur(large, (5, 5), 0).max() + torch.ones(10**6).sum() + (large[..., 0] / 1 @ large[0] / 1).max())
    return batch | {"value": look_up(), "process": os.getpid()}

def epoch(workers):
    data = ImageDataModule(train="photos", resize=300, batch_size=4, num_workers=workers, transform=transform)
    batches = list(data.train_dataloader())
    return len({batch.pop("process") for batch in batches}), plain(batches)

torch.ones(10**6).sum()
threading.Thread(target=keep_reading).start()
(one, expected), (several, batches) = epoch(0), epoch(3)
assert (one, several) == (1, 4) and batches == expected
large = DatasetDataModule(val=torch.ones(8, 10**6), batch_size=2, num_workers=2, multiprocessing_context="fork")
assert sum(batch.sum() for batch in large.val_dataloader()) == 8 * 10**6
still_running = ImageDataModule(train="photos", resize=9, batch_size=1, num_workers=2).train_dataloader()
list(still_running)
"""


@pytest.fixture
def photos():
    write_files(Path.cwd(), {f"photos/{n % 2}/{n}.png": encoded(picture(n)) for n in range(24)})


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", ["usual", "of 1 MB"])
def test_an_unguarded_script_under_spawn_with_its_libraries_running(photos, shared_memory):
    command = [sys.executable, "-c", SCRIPT]
    if shared_memory != "usual":
        private = ["unshare", "--map-root-user", "--mount"]
        if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
            pytest.skip("this user cannot give a process a /dev/shm of its own")
        command = [*private, "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh", *command]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("cores", "environment", "workers"),
    [
        (1, {}, 1),
        (32, {}, 31),
        (96, {"LOCAL_WORLD_SIZE": "8"}, 11),
        (12, {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "12"}, 11),
        (96, {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "12"}, 11),
        (96, {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "96", "LOCAL_WORLD_SIZE": "8"}, 11),
    ],
)
def test_the_default_follows_the_ranks_cores(cores, environment, workers, module, monkeypatch):
    monkeypatch.setattr(worker_count, "_usable_cores", lambda: cores)
    os.environ.update(environment)
    assert module().workers == workers


@on_linux
def test_only_a_default_is_lowered_to_fit_a_containers_memory(module, tmp_path, monkeypatch):
    def processes(**options):
        loader = module(transform=lambda _: {"process": os.getpid()}, **options).train_dataloader()
        return len({batch["process"] for batch in loader} - {os.getpid()})

    (tmp_path / "limit").write_text(f"{2**30 + 2**20}\n")
    monkeypatch.setattr(worker_count, "_MEMORY_LIMITS", [tmp_path / "limit"])
    monkeypatch.setattr(worker_count, "_usable_cores", lambda: 64)
    assert (processes(), processes(num_workers=4)) == (2, 4)
