"""Batches of two ragged scenes an example."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Pass, compare
from benchmarks.startup import print_startup
from feedline.datamodules import SceneDataModule, ScenePairDataModule
from feedline.datamodules.scenes import generate_configurations, generate_scenes, write_scenes

COUNT, BATCH_SIZE = 20_000, 128

Sets = tuple[torch.Tensor, ...]


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    scenes = generate_scenes("discrimination", COUNT)
    targets, refs = (
        torch.tensor(rows, dtype=torch.float32).split(torch.tensor(owners).bincount().tolist())
        for rows, owners in (scenes[:2], scenes[2:4])
    )
    labels = torch.tensor(scenes.labels)

    def feedline() -> Pass:
        loader = SceneDataModule(train=scenes, batch_size=BATCH_SIZE, num_workers=0).train_dataloader()
        return lambda: (
            (b["index"], b["targets"].values, b["targets"].batch, b["refs"].values, b["refs"].batch, b["label"])
            for b in loader
        )

    def check(name: str, batch: Any) -> None:
        torch.testing.assert_close(list(batch), _joined(batch[0], targets, refs, labels), rtol=0, atol=0, msg=name)

    compare(
        f"{COUNT:,} examples of two scenes of 3 to 8 objects, with batch vectors; batch {BATCH_SIZE}; one thread",
        {
            "Feedline": feedline,
            "Concatenating each sample's slices": partial(_sliced, targets, refs, labels),
            "PyG's `DataLoader`": partial(_pyg, targets, refs, labels),
        },
        count=lambda batch: len(batch[0]),
        check=check,
    )
    lists = {f"Pairs of {count:,} scenes in 10 ids": _list(folder, count) for count in (10_000, 100_000)}
    print_startup("Scenes: starting up", {name: partial(_pairs, path) for name, path in lists.items()}, folder)


def _joined(indices: torch.Tensor, targets: Sets, refs: Sets, labels: torch.Tensor) -> list[torch.Tensor]:
    batch = [indices]
    for side in (targets, refs):
        sets = [side[index] for index in indices.tolist()]
        batch += [torch.cat(sets), torch.repeat_interleave(torch.tensor([rows.shape[0] for rows in sets]))]
    return [*batch, labels[indices]]


def _sliced(targets: Sets, refs: Sets, labels: torch.Tensor) -> Pass:
    return lambda: (_joined(indices, targets, refs, labels) for indices in torch.randperm(COUNT).split(BATCH_SIZE))


def _pyg(targets: Sets, refs: Sets, labels: torch.Tensor) -> Pass:
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    graphs = [Data(x=targets[n], refs=refs[n], y=int(labels[n]), number=n) for n in range(COUNT)]
    loader = DataLoader(graphs, BATCH_SIZE, shuffle=True, follow_batch=["refs"])

    def one_pass() -> Iterator[Any]:
        return ((batch.number, batch.x, batch.batch, batch.refs, batch.refs_batch, batch.y) for batch in loader)

    return one_pass


def _list(folder: Path, count: int) -> Path:
    path = folder / f"configurations_{count}"
    if not path.exists():
        write_scenes(path, generate_configurations(2, 5, count // 10, objects=4))
    return path


def _pairs(path: Path) -> ScenePairDataModule:
    return ScenePairDataModule(train=path, batch_size=BATCH_SIZE, cache_dir=path.parent / "packs")
