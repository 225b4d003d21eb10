"""Stands in for `self.log` during a test in the middle of training, and reduces exactly over ranks."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from feedline.delivery.repeats import Tally
from feedline.errors import ConfigError
from feedline.sampling.ranks import from_all_ranks

_LOG_SIGNATURE = inspect.signature(LightningModule.log)


@dataclass
class _Series:
    """The values that a test has logged under one name, and how they are reduced."""

    reduction: str
    logged: bool
    values: list[Any] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    metric_name: str | None = None
    """Where a torchmetrics object lies in the model, in place of values."""
    has_closing_weight: bool = False


class Collector:
    """Gathers what a model logs during one test pass."""

    def __init__(self, trainer: Trainer, tally: Tally) -> None:
        self._trainer, self._model = trainer, trainer.lightning_module
        self._tally = tally
        self._metric_names = {id(part): name for name, part in self._model.named_modules() if isinstance(part, Metric)}
        self._series: dict[str, _Series] = {}
        self.batch: Any = None
        self.key_suffix = ""
        self.results: dict[str, torch.Tensor] = {}
        self.unlogged: set[str] = set()

    def log(self, *arguments: Any, **keywords: Any) -> None:
        call = _LOG_SIGNATURE.bind(self._model, *arguments, **keywords)
        call.apply_defaults()
        given = call.arguments
        name, value = given["name"], given["value"]
        reduction = getattr(given["reduce_fx"], "__name__", given["reduce_fx"]).lower().replace("avg", "mean")
        if reduction not in ("mean", "sum", "max", "min"):
            raise ConfigError(f"self.log({name!r}) asks for reduce_fx={reduction}. Use mean, sum, max or min.")
        key = name + self.key_suffix if given["add_dataloader_idx"] else name
        series = self._series.setdefault(key, _Series(reduction, logged=given["logger"] is not False))

        if isinstance(value, Metric):
            if id(value) not in self._metric_names:
                raise ConfigError(f"The metric in self.log({name!r}) must be an attribute of the model.")
            series.metric_name = self._metric_names[id(value)]
            return
        number = torch.as_tensor(value, dtype=None if isinstance(value, torch.Tensor) else torch.float64)
        if number.numel() != 1:
            raise ConfigError(f"self.log({name!r}) needs one number, but was given the shape {tuple(number.shape)}.")
        if self._tally.in_repeat:
            return
        weight = given["batch_size"]
        if weight is None and self.batch is not None and reduction == "mean":
            weight = extract_batch_size(self.batch)
        if weight is None:
            weight = self._tally.closing_weight or 1
            series.has_closing_weight = self._tally.closing_weight > 0
        series.values.append(number.detach().clone())  # left on its device, so that no step waits for it
        series.weights.append(float(weight))

    def reduce(self) -> None:
        """Move what has been logged into `results`. All ranks must call this together."""
        for series in self._series.values():
            series.values = [float(value) for value in series.values]
        merged: dict[str, _Series] = {}
        for ranks_series in from_all_ranks(self._trainer, self._series):
            for key, series in ranks_series.items():
                whole = merged.setdefault(key, _Series(series.reduction, series.logged, [], [], series.metric_name))
                whole.values += series.values
                whole.weights += series.weights
                whole.has_closing_weight |= series.has_closing_weight
        self._series = {}
        # A key that only a repeat has logged has nothing to show.
        merged = {key: series for key, series in merged.items() if series.values or series.metric_name is not None}

        self.results.update({key: self._result(key, series) for key, series in merged.items()})
        self.unlogged.update(key for key, series in merged.items() if not series.logged)
        for series in merged.values():  # only now, as a MetricCollection's members share their state
            if series.metric_name is not None:
                self._metric(series.metric_name).reset()

    def _result(self, key: str, series: _Series) -> torch.Tensor:
        if series.metric_name is not None:
            result = self._metric(series.metric_name).compute()  # gathers over ranks itself
            if not isinstance(result, torch.Tensor) or result.numel() != 1:
                raise ConfigError(f"The metric in self.log({key!r}) must compute one number, but gave {result!r}.")
            return result.reshape(()).clone()
        if series.has_closing_weight and series.reduction == "mean":
            self._tally.check_means(key, series.values)
        values, weights = torch.tensor([series.values, series.weights], dtype=torch.float64)
        result = (
            (values * weights).sum() / weights.sum()
            if series.reduction == "mean"
            else getattr(values, series.reduction)()
        )
        return result.float()

    def _metric(self, name: str) -> Any:
        return self._model.get_submodule(name)
