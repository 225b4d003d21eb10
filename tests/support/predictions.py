"""Models whose predictions are known, and readers of each format that are not Feedline's."""

import csv
import json
from pathlib import Path

import torch
from lightning.pytorch import LightningModule

from feedline.callbacks import PredictionWriter
from feedline.testing.probe import quiet_trainer

SCORES = [5.0, 1.0, 3.0, 4.0, 2.0, 0.5]
"""Of `Counter`'s validation, after the steps 1, 2 and so on."""


class Returns(LightningModule):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.function(batch)


class Counter(LightningModule):
    """Its predictions tell how many steps its checkpoint has trained, and what it has seen of each picture."""

    def __init__(self, tag: str = "first"):
        super().__init__()
        self.tag = tag
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps = torch.nn.Buffer(torch.tensor(0))

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return self.weight.square()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", SCORES[int(self.steps) - 1], batch_size=1, add_dataloader_idx=False)

    def test_step(self, batch, batch_idx):
        self.log("samples", float(len(batch["index"])), batch_size=1, reduce_fx="sum")
        for key in batch.keys() & {"output", "label"}:
            self.log(f"mean_{key}", batch[key].float().mean(), batch_size=len(batch["index"]))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        count = len(batch["index"])
        return {
            "label": torch.full((count,), 2),
            "steps": self.steps.expand(count),
            "tag": [self.tag] * count,
            "mean": batch.get("image", batch.get("input")).flatten(1).mean(1),
            "module": batch.get("source"),
        }

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def predict(function, data, path="out.jsonl", *, overwrite=False, **options):
    """The rows that are written for a `predict_step` of this function."""
    trainer = quiet_trainer(callbacks=[PredictionWriter(path, overwrite)], **options)
    trainer.predict(Returns(function), data, return_predictions=False)
    return read_rows(path) if trainer.is_global_zero else None


def read_rows(path):
    path = Path(path)
    match path.suffix.lower():
        case ".csv":
            with path.open(encoding="utf-8-sig", newline="") as file:
                return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
        case ".jsonl":
            return [json.loads(line, parse_constant=_refuse) for line in path.read_bytes().splitlines()]
        case ".json":
            return json.loads(path.read_bytes(), parse_constant=_refuse)
        case ".parquet":
            import pyarrow.parquet

            return pyarrow.parquet.read_table(path).to_pylist()
    import openpyxl

    titles, *rows = openpyxl.load_workbook(path, data_only=True).active.values
    return [dict(zip(titles, row, strict=True)) for row in rows]


def column(rows, title):
    return [row[title] for row in rows]


def _refuse(word):
    raise ValueError(f"{word} is not JSON")
