"""Held-out chamfer distance of a trained chair automaton, beside its baselines.

python -m benchmarks.chairs CHECKPOINT
"""

import sys

import torch

from benchmarks.harness import print_table
from feedline.datamodules import VoxelDataModule
from feedline.examples.automaton import Automaton
from feedline.metrics import chamfer_distance


@torch.no_grad()
def main(checkpoint: str) -> None:
    torch.manual_seed(0)
    data = VoxelDataModule.load_from_checkpoint(checkpoint)
    trained = Automaton.load_from_checkpoint(checkpoint, map_location="cpu")
    train, test = (data.batch(split, range(len(data.dataset(split)))) for split in ("train", "test"))

    def score(shapes, targets=test["target"]) -> float:
        return torch.stack([chamfer_distance(*pair) for pair in zip(shapes, targets, strict=False)]).mean().item()

    # The average chair gets the occupancy threshold that suits the training chairs best.
    occupancy = trained.to_grid(train["target"]).float().mean(0, keepdim=True)
    averages = [trained.to_cells(occupancy > threshold / 100)[0] for threshold in range(10, 42, 2)]
    average = min(averages, key=lambda shape: score([shape] * len(train["target"]), train["target"]))

    untrained = Automaton(**{name: value for name, value in trained.hparams.items() if not name.startswith("_")})
    contenders = {
        "The trained automaton": trained.complete(test["state"]),
        "The average training chair": [average] * len(test["target"]),
        "An untrained automaton": untrained.complete(test["state"]),
        "The partial input": test["state"],
    }
    rows = [[name, f"{score(shapes):.2f}"] for name, shapes in contenders.items()]
    print_table(f"{len(test['target'])} held-out chairs", ["Completion", "Chamfer distance, in cells squared"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
