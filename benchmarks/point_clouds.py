"""Sampling points from real meshes, beside PyG's transforms on meshes that it holds in memory."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Pass, compare
from benchmarks.real_data import real_files
from feedline.datamodules import PointCloudDataModule

BATCH, POINTS = 32, 1024


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    root = real_files("shapes/psb/*/*.off", "meshes of the Princeton Shape Benchmark")[0].parents[1]
    forget = partial(shutil.rmtree, folder / "packs", ignore_errors=True)
    for title, augmented in (("points alone", False), ("with normals, turned, rescaled and jittered", True)):
        contenders = {"Feedline": partial(feedline, root, folder, augmented), "PyG": partial(pyg, root, augmented)}
        compare(
            f"Point clouds: {title}",
            contenders,
            count=lambda batch: len(batch[1]),
            check=check,
            unit="shapes",
            forget=forget,
        )


def check(name: str, batch: Any) -> None:
    points = batch[0].reshape(BATCH, POINTS, 3)
    radii = points.norm(dim=2).amax(1)
    assert 0.5 < radii.min() <= radii.max() < 2.5, name


def feedline(root: Path, folder: Path, augmented: bool) -> Pass:
    options: Any = (
        {"normals": True, "rotate": True, "up": "y", "rescale": (0.8, 1.25), "jitter": 0.01} if augmented else {}
    )
    data = PointCloudDataModule(
        train=root, points=POINTS, batch_size=BATCH, num_workers=0, cache_dir=folder / "packs", **options
    )
    loader = data.train_dataloader()
    return lambda: ((batch["points"], batch["label"]) for batch in loader)


def pyg(root: Path, augmented: bool) -> Pass:
    from torch_geometric import transforms
    from torch_geometric.data import InMemoryDataset
    from torch_geometric.io import read_off
    from torch_geometric.loader import DataLoader

    files = sorted(root.glob("*/*.off"))
    classes, meshes = sorted({file.parent.name for file in files}), []
    for file in files:
        mesh = transforms.NormalizeScale()(read_off(str(file)))
        mesh.y = torch.tensor([classes.index(file.parent.name)])
        meshes.append(mesh)
    steps = [transforms.SamplePoints(POINTS, include_normals=augmented)]
    if augmented:
        steps += [
            transforms.RandomRotate(180, axis=1),
            transforms.RandomScale((0.8, 1.25)),
            transforms.RandomJitter(0.01),
        ]
    dataset = InMemoryDataset(
        transform=transforms.Compose(steps)
    )  # as its ModelNet is, which keeps each mesh once read
    dataset.data, dataset.slices = dataset.collate(meshes)
    loader = DataLoader(dataset, BATCH, shuffle=True)
    return lambda: ((batch.pos, batch.y) for batch in loader)
