"""What `self.log` has gathered in training, which schedulers and monitors read and Lightning's checkpoints lack."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torch import Tensor
from torchmetrics import Metric

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")


class _Restored(_Metadata):
    """The options of a `self.log` before the restart. Lightning would refuse a call whose options have changed."""

    def __eq__(self, other: object) -> bool:
        return True


def latest_metrics(trainer: Trainer, *, up_to_date: bool) -> dict[str, Tensor]:
    """`trainer.callback_metrics`. Bringing them up to date may need all the ranks."""
    metrics = trainer.callback_metrics if up_to_date else trainer._logger_connector._callback_metrics
    return {name: value.detach().clone() for name, value in metrics.items() if type(value) is Tensor}


def epoch_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """What each metric that training logs for the whole epoch has added up so far."""
    sums = {}
    for key, logged in trainer.fit_loop.epoch_loop._results.valid_items():
        meta = logged.meta
        if not meta.on_epoch or meta.sync.group is not None:
            continue
        metric = logged if logged.is_tensor else logged.value
        state = {name: _copied(value) for name, value in metric.metric_state.items()}
        if all(value is not None for value in state.values()):
            sums[key] = {
                "options": {name: getattr(meta, name) for name in _OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__},
                "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
                "is_tensor": logged.is_tensor,
                "state": state,
            }
    return sums


def restore_epoch_sums(trainer: Trainer, sums: dict[str, dict[str, Any]]) -> None:
    modules = dict(trainer.lightning_module.named_modules())
    for key, saved in sums.items():
        meta = _Restored(**saved["options"])
        meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"])
        logged = _ResultMetric(meta, saved["is_tensor"])
        metric = logged if logged.is_tensor else modules.get(meta.metric_attribute)
        if not isinstance(metric, Metric) or metric.metric_state.keys() != saved["state"].keys():
            continue
        for name, value in saved["state"].items():
            setattr(metric, name, value)
        if not logged.is_tensor:
            logged.value = metric
        logged._update_count = metric._update_count = 1  # or computing it would warn
        trainer.fit_loop.epoch_loop._results[key] = logged


def forget_restored_sums(trainer: Trainer) -> None:
    """Drops the restored sums, once their epoch has ended."""
    results = trainer.fit_loop.epoch_loop._results
    for key in [key for key, logged in results.items() if isinstance(logged.meta, _Restored)]:
        del results[key]


def undefined_epoch_end_logs(trainer: Trainer) -> list[str]:
    """The names under which `on_train_epoch_end` has logged NaN."""
    return [each.meta.name for each in _epoch_end_logs(trainer).values() if each.is_tensor and each.value.isnan()]


def forget_epoch_end_logs(trainer: Trainer) -> None:
    for key in _epoch_end_logs(trainer):
        del trainer.fit_loop.epoch_loop._results[key]


def _epoch_end_logs(trainer: Trainer) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results
    return {key: logged for key, logged in results.items() if logged.meta.fx == "on_train_epoch_end"}


def _copied(state: Any) -> Tensor | list[Tensor] | None:
    """A copy of a metric's state, or None for one that a weights-only checkpoint might not hold."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if all(isinstance(each, Tensor) for each in state):
        return [each.detach() for each in state]
    return None
