"""The runs that release 0.1 recorded. Paths are relative to `v1/data`."""

import random

import numpy as np
import torch
from lightning.pytorch import LightningModule

from feedline import Ragged
from feedline.callbacks import RandomState, ReplayBuffer, ValidateEvery
from feedline.datamodules import (
    CIFAR10DataModule,
    CombinedDataModule,
    DatasetDataModule,
    EpisodeDataModule,
    Feature,
    LMDBDataModule,
    SceneDataModule,
    ScenePairDataModule,
    SequenceDataModule,
    VoxelDataModule,
)
from feedline.testing.probe import quiet_trainer

SAVED_STEP, LAST_STEP = 2, 9
"""Every run's epoch ends between these two."""


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"index": index, "torch": torch.rand(2), "numpy": np.random.rand(), "python": random.random()}


def add_noise(batch, generator):
    return batch | {"noise": torch.rand(len(batch["index"]), generator=generator)}


def speech(**options):
    inputs = [Feature("frames", ".npy", 2, 4, normalize=True), Feature("frames", ".f0", 1, 4, normalize=True)]
    return SequenceDataModule(train="names.txt", inputs=inputs, outputs=[Feature("audio", ".wav")], **options)


def corpora():
    return [LMDBDataModule(train=path, pad=1, mirror=True, stored_order="rgb") for path in ("raw", "converted")]


SMALL = {"batch_size": 3, "seed": 5, "num_workers": 0}
RUNS = {
    "lmdb": lambda: LMDBDataModule(
        train="raw", mean="compute", std="compute", pad=1, mirror=True, val_fraction=0.2, transform=add_noise, **SMALL
    ),
    "lmdb_files": lambda: LMDBDataModule(
        train="converted", random_resized_crop=True, crop=3, replacement=True, drop_last=True, **SMALL
    ),
    "cifar10": lambda: CIFAR10DataModule(root=".", crop=4, pad=1, **SMALL),
    "sequences": lambda: speech(labels="labels.csv", segment_length=40, min_length=12, val_fraction=0.2, **SMALL),
    "sequences_bucketed": lambda: SequenceDataModule(train="audio", labels=r"^(\w)", bucket=True, **SMALL),
    "sequences_budgeted": lambda: speech(max_batch_steps=150, **SMALL),
    "scenes": lambda: SceneDataModule(train="scenes.txt", task="object", **SMALL),
    "scene_pairs": lambda: ScenePairDataModule(train="configurations.txt", **SMALL),
    "episodes": lambda: EpisodeDataModule(
        train="episodes", instructions="episodes/instructions.pkl", max_episode_length=2, **SMALL
    ),
    "voxels": lambda: VoxelDataModule(train="shapes", voxel_size=0.5, sphere_radius=1, **SMALL),
    "dataset": lambda: DatasetDataModule(train=Noise(), **SMALL),
    "concatenated": lambda: CombinedDataModule(modules=corpora(), **SMALL),
    "merged": lambda: CombinedDataModule(modules=corpora(), mode="merge", **SMALL),
    "replay": lambda: VoxelDataModule(train="grids.npy", val_fraction=0.2, **SMALL),
}


class Keeper(LightningModule):
    """Keeps its training batches. Under replay it moves each state by a draw from the global generator."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        self.batches.append({key: vars(value) if isinstance(value, Ragged) else value for key, value in batch.items()})
        if "phase" not in batch:
            return self.weight.square()
        state = Ragged(batch["state"].values + torch.randint(9, ()), batch["state"].counts)
        return {"loss": self.weight.square(), "replay": {"state": state, "complete": batch["index"] % 2 == 0}}

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(run, *callbacks, checkpoint=None):
    """The batches that the run trains on."""
    own = [ReplayBuffer(5, max_phase=3, settle_steps=1), RandomState(), ValidateEvery(4)] if run == "replay" else []
    trainer = quiet_trainer(max_steps=LAST_STEP, callbacks=[*own, *callbacks])
    trainer.fit(model := Keeper(), RUNS[run](), ckpt_path=checkpoint)
    return model.batches
