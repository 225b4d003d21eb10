"""The callback that writes predictions."""

import math
import os
import signal
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.datamodule import DataModule
from feedline.delivery.evaluation import EvaluationLoader
from feedline.delivery.repeats import is_repeat
from feedline.errors import ConfigError, DataError
from feedline.lightning_internals import shadowed
from feedline.predictions.columns import Columns, sample_count
from feedline.predictions.formats.text import plain
from feedline.predictions.mixtures import parts_of
from feedline.predictions.naming import Naming
from feedline.predictions.ordering import Merger, Placed
from feedline.predictions.output import Output, checked_path, refuse_existing
from feedline.sampling.agreement import failing_together
from feedline.sampling.ranks import has_peers, to_first_rank
from feedline.util.indices import as_array


class PredictionWriter(Callback):
    """Writes what `predict_step` returns as it goes: one row for each sample, with its name, in the source's order.

    Rank 0 writes the rows of all ranks, so they need no shared disk. The file appears only once it is complete. Give
    `Trainer.predict` `return_predictions=False`, or Lightning keeps every batch's in memory too.

    Args:
        path: Ends in .csv, .jsonl, .parquet or .xlsx, or in .json for COCO's results.
        overwrite: Replace earlier predictions there. Any other file is never replaced.
    """

    def __init__(self, path: str | os.PathLike, overwrite: bool = False) -> None:
        self.path, self.overwrite = checked_path(path), overwrite
        self._run: _Prediction | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            with _together(trainer):
                if trainer.is_global_zero:
                    refuse_existing(self.path, _data_of(trainer), overwrite=self.overwrite)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run = _Prediction(trainer)
        with _together(trainer):
            if trainer.is_global_zero:
                self._run.write_to(Output(self.path, _data_of(trainer), overwrite=self.overwrite))

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert self._run is not None
        if trainer.received_sigterm:  # which Lightning's prediction loop would ignore, until the job is killed
            raise SystemExit(128 + signal.SIGTERM)
        self._run.step(outputs, batch, batch_idx, dataloader_idx)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._run is not None
        with _together(trainer):
            self._run.finish()
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._run is not None:
            self._run.resources.close()
            self._run = None


class _Prediction:
    """One call of `Trainer.predict`, on one rank."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loaders = _loaders_of(trainer)
        data = _data_of(trainer)
        self._data = data if isinstance(data, DataModule) else None
        self._naming = Naming(self._loaders, self._data)
        self._columns = Columns(self._data)
        self._built: deque[Any] = deque()
        """The batches in flight, as they were before `as_tuple`, a change of precision or a transfer hook."""
        self._steps = 0
        self._counts = [0] * len(self._loaders)
        self._output: Output | None = None
        self.resources = ExitStack()
        for loader in self._loaders:
            if isinstance(loader, EvaluationLoader):
                noting = partial(self._note, loader.format_batch)
                self.resources.enter_context(shadowed(loader, "format_batch", noting))
            elif trainer.world_size > 1:
                raise ConfigError(
                    "On several ranks, PredictionWriter must know which samples each has, which a plain DataLoader "
                    "does not tell. Give its dataset to DatasetDataModule(predict=...)."
                )

    def write_to(self, output: Output) -> None:
        self._output = self.resources.enter_context(closing(output))
        self._merger = self.resources.enter_context(closing(Merger(self._trainer.world_size, output.scratch)))

    def step(self, outputs: Any, batch: Any, number: int, set_number: int) -> None:
        self._steps += 1
        if isinstance(self._loaders[set_number], EvaluationLoader):
            batch = self._built.popleft()
        rows = [] if is_repeat(self._trainer) else self._rows(outputs, batch, number, set_number)
        with torch.inference_mode(False):  # gloo writes from threads of its own, which are not in that mode
            of_ranks = to_first_rank(self._trainer, rows)
        if self._output is not None:
            self._output.write(self._merger.add(of_ranks))

    def finish(self) -> None:
        expected = sum(self._trainer.num_predict_batches)
        if math.isfinite(expected) and self._steps < expected:
            raise DataError(
                f"Predicting ended after {self._steps:,} of {expected:,} batches, as when a step raises StopIteration. "
                "No file was written."
            )
        if self._output is not None:
            self._output.write(self._merger.rest())
            if not self._output.count:
                raise DataError("The loaders gave no samples, so no file was written.")
            self._output.finish()

    def _note(self, format_batch: Callable[[Any], Any], batch: Any) -> Any:
        self._built.append(dict(batch) if isinstance(batch, Mapping) else batch)
        return format_batch(batch)

    def _rows(self, outputs: Any, batch: Any, number: int, set_number: int) -> list[Placed]:
        loader = self._loaders[set_number]
        batch = batch if isinstance(batch, Mapping) else {}
        if isinstance(loader, EvaluationLoader):
            positions = loader.share.batches[number]
            indices = loader.dataset.stored_positions(as_array(positions))
        else:
            first = self._counts[set_number]
            positions = range(first, first + sample_count(outputs))
            indices = as_array(positions)
            self._counts[set_number] = positions.stop
        parts = parts_of(self._data, loader, indices)
        columns = self._naming.of(batch, indices, parts, set_number)
        for title, cells in self._columns.of(outputs, batch, parts).items():
            if title not in columns:
                columns[title] = cells
            elif title not in ("index", "name") or plain(cells) != columns[title]:  # or it was only handed on
                columns[f"predicted_{title}"] = cells
        rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
        return [((set_number, position), row) for position, row in zip(positions, rows, strict=True)]


def _loaders_of(trainer: Trainer) -> list[Any]:
    loaders = trainer.predict_dataloaders
    if len(trainer.num_predict_batches) == 1 and not isinstance(loaders, list | tuple | Mapping):
        return [loaders]
    listed = list(loaders.values() if isinstance(loaders, Mapping) else loaders)  # type: ignore[arg-type]
    return listed if len(listed) == len(trainer.num_predict_batches) else [loaders]


def _data_of(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def _together(trainer: Trainer) -> Any:
    return failing_together(trainer) if has_peers(trainer) else nullcontext()
