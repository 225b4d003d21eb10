import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size, sized_len
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from feedline import lightning_internals as internals
from feedline.callbacks.cadence import Cadence
from feedline.callbacks.sets import datamodule_of
from feedline.datamodule import DataModule
from feedline.datamodule.metric_names import publish_scalars
from feedline.sampling.ranks import from_all_ranks
from feedline.util.effort import Stage

_BOTTLENECK_SHARE = 0.1
_MOST_PRINTED = 16  # a mixture adds two figures for each module
_ADVICE: dict[Stage, str] = {
    "storage": "try shuffle='blocks', cache_limit or a nearer copy",
    "decoding": "try more workers",
    "transforms": "try more workers or lighter transforms",
}


@dataclass
class _Window:
    """The totals since the last summary."""

    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    effort: dict[Stage, float] = field(default_factory=dict)
    places: int = 0
    real: Any = 0
    """The number of real places in padded batches. A tensor while it adds up, so that no step waits for a GPU."""


class SummarizeEvery(Cadence):
    """Logs the speed of training since the last summary, and whether loading holds it back.

    The keys are `summary/samples_per_second`, `summary/data_wait_share` and `summary/passes`. Time runs from
    asking for a batch to the end of its step, so validation, tests and checkpoints do not count.

    With a Feedline DataModule, `summary/storage_wait_share`, `summary/decoding_wait_share` and
    `summary/transforms_wait_share` divide the waiting as the workers' time is divided.

    A callback or DataModule adds figures by defining `summary_figures(trainer)`, which all ranks call together.

    Args:
        steps: The period, in optimizer steps.
        start: The earliest step.
        verbose: Print the summary too.
    """

    def __init__(self, steps: int, start: int = 0, *, verbose: bool = True) -> None:
        super().__init__(steps, start)
        self.verbose = verbose
        self._window = _Window()
        self._asked_at = 0.0
        self._shadows = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        internals.move_callback(trainer, self, 0)  # stops the clock before other callbacks do their work

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._window, self._asked_at = _Window(), time.perf_counter()
        _take_effort(trainer)
        self._shadows.enter_context(internals.on_each_fetch(trainer, self._start_clock, self._count_wait))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._window.samples += _sample_count(batch)
        mask_key = getattr(datamodule_of(trainer), "mask_key", None)
        if isinstance(batch, Mapping) and mask_key in batch:
            self._window.places += batch[mask_key].numel()
            self._window.real += batch[mask_key].count_nonzero()
        self._window.seconds += time.perf_counter() - self._asked_at
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self._window.real, self._window.effort = int(self._window.real), _take_effort(trainer)
        windows, self._window = from_all_ranks(trainer, self._window), _Window()
        rate = sum(window.samples for window in windows) / max(window.seconds for window in windows)
        slowest = max(windows, key=lambda window: window.waited / window.seconds)  # all ranks wait for it
        share, effort = slowest.waited / slowest.seconds, slowest.effort
        causes = {stage: effort.get(stage, 0) / sum(effort.values()) for stage in _ADVICE if effort}
        figures = {"samples_per_second": rate or None, "data_wait_share": share, "passes": _passes(trainer)}
        added: dict[str, float] = {}
        places = sum(window.places for window in windows)
        if places:
            added["padding_share"] = 1 - sum(window.real for window in windows) / places
        for reporter in (datamodule_of(trainer), *internals.callbacks(trainer)):
            added |= getattr(reporter, "summary_figures", lambda _: {})(trainer)
        figures |= added | {f"{stage}_wait_share": share * part for stage, part in causes.items()}
        publish_scalars(trainer, {f"summary/{name}": value for name, value in figures.items() if value is not None})
        if self.verbose:
            verdict = _bottleneck(causes) if share >= _BOTTLENECK_SHARE else "loading keeps up"
            parts = [f"{rate:,.0f} samples a second"] if rate else []
            parts += [] if figures["passes"] is None else [f"{figures['passes']:.2f} passes"]
            parts += [f"{name.replace('_', ' ')} {round(value, 2):,}" for name, value in added.items()][:_MOST_PRINTED]
            pl_module.print(f"Step {self.step}:", ", ".join([*parts, f"{share:.1%} waiting for data ({verdict})"]))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._shadows.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._shadows.close()

    def _start_clock(self) -> None:
        self._asked_at = time.perf_counter()

    def _count_wait(self) -> None:
        self._window.waited += time.perf_counter() - self._asked_at


def _take_effort(trainer: Trainer) -> dict[Stage, float]:
    """Since the last call. Empty where a device or another loader build the batches."""
    data = datamodule_of(trainer)
    if not isinstance(data, DataModule) or not data.split_names("train"):
        return {}
    effort = data.dataset("train").effort
    taken = {stage: effort.pop(stage) for stage in list(effort)}
    return taken if taken.get("decoding") else {}


def _bottleneck(causes: dict[Stage, float]) -> str:
    if not causes:
        return "loading is a bottleneck: try more workers"
    shares = ", ".join(f"{part:.0%} {stage}" for stage, part in causes.items())
    return f"loading is a bottleneck: {_ADVICE[max(causes, key=causes.__getitem__)]}. Its time is {shares}"


def _sample_count(batch: Any) -> int:
    """0 where it cannot be told."""
    if isinstance(batch, Mapping) and "index" in batch:
        return len(batch["index"])
    first = batch[0] if isinstance(batch, list | tuple) and batch else None
    if isinstance(first, list | tuple):  # such as a detection model's list of images
        return len(first)
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:
        return 0


def _passes(trainer: Trainer) -> float | None:
    data, loader = datamodule_of(trainer), trainer.train_dataloader
    if isinstance(data, DataModule):
        return statistics.fmean(from_all_ranks(trainer, data.passes))  # they differ under a replay buffer
    length = None if isinstance(loader, Mapping | list | tuple) else sized_len(loader)
    return internals.batches_begun(trainer) / length if length else None
