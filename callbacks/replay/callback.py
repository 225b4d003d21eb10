"""Training on a model's own unfinished outputs, or on samples that it has seen before."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.callbacks.per_rank import load_per_rank, save_per_rank
from feedline.callbacks.replay.entries import ZEROS, DrawPadding
from feedline.callbacks.replay.fields import kinds_of
from feedline.callbacks.replay.pool import EntryPool
from feedline.callbacks.replay.rules import Rules
from feedline.callbacks.replay.streams import Streams
from feedline.callbacks.sets import datamodule_of
from feedline.datamodule import DataModule
from feedline.dataset import Batch
from feedline.delivery.tensors import map_tensors
from feedline.draws import seed_for_rank
from feedline.errors import ConfigError, listed
from feedline.lightning_internals import callbacks, move_callback, overfits_batches
from feedline.sampling.ranks import from_all_ranks
from feedline.util.arguments import number_from_zero, optional_whole_number, positive_number, whole_number

_KEY, _VERSION = "feedline_replay_buffer", 1
_LEAST_PATIENCE, _MOST_PATIENCE = 1_000, 100_000
_MOST_ENTRIES = 2**28


class ReplayBuffer(Callback):
    """Feeds training from a buffer of samples, which the model may change from step to step.

    Batches gain `phase`, the steps that each sample has had. `training_step` returns
    `{"loss": loss, "replay": {field: new value, "complete": flags, "done": flags, "restart": flags}}`.

    Args:
        capacity: The entries on each rank, which must be at least the batch size.
        key: The field whose rows are an entry's size. A dense tensor counts one row a sample.
        mean_size: A batch holds at most this many rows times the batch size, and always one entry.
        max_size: Drop entries with more rows. Empty ones are always dropped.
        max_phase: Retire an entry once its phase passes this.
        settle_steps: Retire an entry this many steps after the one that first marked it `complete`.
        on_host: Keep entries in host memory, not on the training device.
        save_contents: Put the entries in checkpoints. Without them, a resumed run starts with fresh samples.
        fresh: Each batch also holds the next batch of the data, under the keys `fresh_<key>`.
        prioritized: Draw with replacement, in proportion to `replay["priority"]` to the power `alpha`.
        alpha: How much priorities count. 0 makes every entry equally likely.
        beta: The exponent of the `weight` that prioritised batches gain. It may be changed during a run.
        keep: Carry the entries over into the next `fit`.
        reservoir: Offer a batch of the data to the full buffer at each step, by reservoir sampling.
    """

    def __init__(
        self,
        capacity: int = 1024,
        key: str = "state",
        *,
        mean_size: float | None = None,
        max_size: int | None = None,
        max_phase: int | None = None,
        settle_steps: int | None = None,
        on_host: bool = False,
        save_contents: bool = True,
        fresh: bool = False,
        prioritized: bool = False,
        alpha: float = 1,
        beta: float = 1,
        keep: bool = False,
        reservoir: bool = False,
    ) -> None:
        if not prioritized and (alpha, beta) != (1, 1):
            raise ConfigError("alpha and beta apply to priorities. Set prioritized=True, or leave them out.")
        if whole_number("capacity", capacity, minimum=1) > _MOST_ENTRIES:
            raise ConfigError(f"ReplayBuffer's capacity={capacity:,} is above the limit of {_MOST_ENTRIES:,}.")
        self.rules = Rules(
            capacity=int(capacity),
            key=key,
            mean_size=None if mean_size is None else positive_number("mean_size", mean_size),
            max_size=optional_whole_number("max_size", max_size, minimum=1),
            max_phase=optional_whole_number("max_phase", max_phase, minimum=0),
            settle_steps=optional_whole_number("settle_steps", settle_steps, minimum=0),
            alpha=number_from_zero("alpha", alpha) if prioritized else None,
            reservoir=reservoir,
        )
        self.on_host, self.save_contents, self.beta = on_host, save_contents, number_from_zero("beta", beta)
        self.pool = EntryPool(self.rules, torch.device("cpu"))
        self._shows, self._keeps = fresh, keep
        self._data: Any = None
        self._streams: Streams | None = None
        self._refill_position: int | None = None
        self._carried_over = False
        self._classes: list[str] | None = None
        self._rank = 0

    # What the DataModule asks of its feeder

    def next_batch(self) -> Batch:
        data = self._data
        active = callbacks(data.trainer)
        if self not in active:  # a Tuner runs its trials without the user's callbacks
            active.append(self)
        self._streams = self._streams or Streams(data, shows=self._shows, refill_position=self._refill_position)
        if self._carried_over:
            self._begin_next_task(next(self._streams.refills))
        # Three epochs hold every sample at least twice, unless they would take too long.
        patience = min(max(3 * len(data.dataset("train")), _LEAST_PATIENCE), _MOST_PATIENCE)
        self._classes = self._data.classes if self._keeps else None
        self.pool.top_up(map(self._like_entries, self._streams.refills), patience)
        batch = self.pool.draw(data.batch_size, seed_for_rank(data.seed, self._rank), self.beta)
        if not self._shows:
            return batch
        shown = self._streams.shown()  # the model may change its copy, and the reservoir gets the original
        return _with_fresh(batch, map_tensors(torch.clone, shown) if self.rules.reservoir else shown)

    def for_evaluation(self, batch: Batch) -> Batch:
        count = len(batch[next(iter(kinds_of(batch)))])
        added = {"phase": torch.zeros(count, dtype=torch.int64)}
        if self.rules.alpha is not None:
            added["weight"] = torch.ones(count)
        return _with_fresh({**batch, **added}, batch) if self._shows else {**batch, **added}

    # What SummarizeEvery asks

    def summary_figures(self, trainer: Trainer) -> dict[str, float]:
        own = len(self.pool), *self.pool.totals(), self.pool.dropped
        entries, size, phases, dropped = map(sum, zip(*from_all_ranks(trainer, own), strict=True))
        figures = {"entries": entries, "size": size, "mean_phase": phases / max(entries, 1), "dropped": dropped}
        return {f"replay_{name}": value for name, value in figures.items()}

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = datamodule_of(trainer)
        if not isinstance(data, DataModule):
            if stage != "fit":
                return
            raise ConfigError("ReplayBuffer needs a Feedline DataModule, passed to fit itself and not as loaders.")
        if data.feeder not in (None, self):
            raise ConfigError("The Trainer has more than one ReplayBuffer. Keep one.")
        if stage == "fit" and overfits_batches(trainer):
            raise ConfigError("A ReplayBuffer cannot repeat batches for overfit_batches. Use the DataModule's overfit.")
        if stage == "fit" and trainer.global_step == 0:
            device = torch.device("cpu") if self.on_host else trainer.strategy.root_device
            self._start_pool(device, _padding_of(data))
        self._data, self._streams, self._rank, data.feeder = data, None, trainer.global_rank, self

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batch_size = self._data.batch_size  # only now, as a BatchSizeFinder may raise it
        if self.rules.capacity < batch_size:
            raise ConfigError(f"ReplayBuffer's capacity={self.rules.capacity} is below {batch_size=}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        move_callback(trainer, self, 0)  # so that summaries and checkpoints see each step's push

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self.pool.push(outputs)
        rules, flags, streams = self.rules, outputs["replay"], self._streams
        shown = streams and streams.end_step()
        if streams and rules.reservoir:
            offered = shown if self._shows else next(streams.refills)
            if offered:
                self.pool.offer(offered, seed_for_rank(self._data.seed, self._rank))
        retires = rules.max_phase is not None or "done" in flags
        settles = rules.settle_steps is not None and "complete" in flags
        if self.pool.steps == 1 and not (retires or settles or rules.reservoir or (self._shows and not self._keeps)):
            warnings.warn(
                "Nothing can retire a ReplayBuffer entry, so fresh samples replace only dropped ones. Set max_phase "
                "or reservoir, set settle_steps and return 'complete', or return 'done'.",
                stacklevel=1,
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        data = datamodule_of(trainer)
        if isinstance(data, DataModule):  # ranks use fresh samples up at their own rates
            state = self.pool.state_dict(contents=self.save_contents) | self._positions(data)
            checkpoint[_KEY] = save_per_rank(trainer, state, _VERSION, large=True)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint and trainer.training:
            state = load_per_rank(trainer, checkpoint[_KEY], _VERSION, "replay buffer")
            if state is not None:
                self.pool.load_state_dict(state)
                self._data.cursor.position, self._refill_position = state["position"], state.get("refill_position")
                self._streams, self._carried_over = None, False

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._data is not None:
            self._data.feeder, self._refill_position = None, self._positions(self._data).get("refill_position")
        self._data = self._streams = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _like_entries(self, fresh: Batch) -> Batch:
        """Entries from a checkpoint may be older than a key that the source has gained."""
        kinds, optional = self.pool.store.kinds, self._data.dataset("train").dataset.optional_keys
        gained = set(optional) - kinds.keys()
        if not kinds or not gained:
            return fresh
        return {name: each for name, each in fresh.items() if name not in gained}

    def _positions(self, data: DataModule) -> dict[str, int]:
        refills = {} if self._refill_position is None else {"refill_position": self._refill_position}
        return self._streams.positions() if self._streams else {"position": data.cursor.position} | refills

    def _start_pool(self, device: torch.device, padding: DrawPadding) -> None:
        self._refill_position, self._carried_over = None, self._keeps and len(self.pool) > 0
        if not self._carried_over:
            self.pool = EntryPool(self.rules, device, padding)
        elif (device, padding) != (self.pool.device, self.pool.padding):
            state, self.pool = self.pool.state_dict(contents=True), EntryPool(self.rules, device, padding)
            self.pool.load_state_dict(state)

    def _begin_next_task(self, first: Batch) -> None:
        """A full buffer might not take in a sample for a long time, so the new data is compared at once."""
        advice = " With keep=True, every fit must serve the same fields. Make them agree, or use a new ReplayBuffer."
        self.pool.store.check_fit(first, exactly=True, padded=self._data.mask_key is not None, advice=advice)
        before, now = self._classes or [], self._data.classes or []
        if any(old != new for old, new in zip(before, now, strict=False)):
            raise ConfigError(
                f"The kept entries' labels stand for {listed(before)}, and this fit's for {listed(now)}. With "
                "keep=True, give every DataModule the same classes=[...]."
            )
        self.pool.forget_waiting()
        self.pool.take_in(first)
        self._carried_over = False


def _padding_of(data: DataModule) -> DrawPadding:
    if not data.mask_key:
        return ZEROS
    return DrawPadding(data.pad_value, data.opened_datasets()[0].padding())


def _with_fresh(batch: Batch, fresh: Batch) -> Batch:
    added = {f"fresh_{name}": value for name, value in fresh.items()}
    taken = sorted(added.keys() & batch.keys())
    if taken:
        raise ConfigError(f"With fresh=True, ReplayBuffer uses the names {taken} itself. Rename them in the batch.")
    return batch | added
