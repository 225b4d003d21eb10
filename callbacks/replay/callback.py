import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.callbacks.per_rank import load_per_rank, save_per_rank
from feedline.callbacks.replay.fields import kinds_of
from feedline.callbacks.replay.pool import Pool, Rules
from feedline.callbacks.sets import datamodule_of
from feedline.datamodule import DataModule
from feedline.dataset import Batch
from feedline.draws import seed_for_rank
from feedline.errors import ConfigError
from feedline.lightning_internals import callbacks, move_callback, overfits_batches
from feedline.sampling.ranks import from_all_ranks
from feedline.util.arguments import optional_whole_number, positive_number, whole_number

_KEY, _VERSION = "feedline_replay_buffer", 1
_LEAST_PATIENCE, _MOST_PATIENCE = 1_000, 100_000


class ReplayBuffer(Callback):
    """Feeds training from a buffer of the model's own unfinished states.

    Batches gain `phase`, the steps that each sample has had. `training_step` returns
    `{"loss": loss, "replay": {field: new value, "complete": flags, "done": flags}}`.

    Args:
        capacity: Entries on each rank.
        key: The field whose rows are an entry's size. A dense tensor counts one row a sample.
        mean_size: A draw holds at most this many rows times the batch size, and always one entry.
        max_size: Drop entries with more rows. Empty ones are always dropped.
        max_phase: Retire an entry once its phase passes this.
        settle_steps: Retire an entry this many steps after the one that first marked it `complete`.
        on_host: Keep entries in host memory, not on the training device.
        save_contents: Put the entries in checkpoints. Without them, a resumed run starts with fresh samples.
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
    ) -> None:
        self.rules = Rules(
            capacity=whole_number("capacity", capacity, minimum=1),
            key=key,
            mean_size=None if mean_size is None else positive_number("mean_size", mean_size),
            max_size=optional_whole_number("max_size", max_size, minimum=1),
            max_phase=optional_whole_number("max_phase", max_phase, minimum=0),
            settle_steps=optional_whole_number("settle_steps", settle_steps, minimum=0),
        )
        self.on_host, self.save_contents = on_host, save_contents
        self.pool = Pool(self.rules, torch.device("cpu"))
        self._data: Any = None
        self._fresh: Iterator[Batch] | None = None
        self._rank = 0

    # What the DataModule asks of its feeder

    def next_batch(self) -> Batch:
        data = self._data
        if self not in (listed := callbacks(data.trainer)):  # a Tuner runs its trials without the user's callbacks
            listed.append(self)
        self._fresh = self._fresh or data.fresh_batches()
        # Three passes hold every sample at least twice, unless they would take too long.
        self.pool.top_up(self._fresh, min(max(3 * len(data.dataset("train")), _LEAST_PATIENCE), _MOST_PATIENCE))
        return self.pool.draw(data.batch_size, seed_for_rank(data.seed, self._rank))

    def for_evaluation(self, batch: Batch) -> Batch:
        count = len(batch[next(iter(kinds_of(batch)))])
        return {**batch, "phase": torch.zeros(count, dtype=torch.int64)}

    # What SummarizeEvery asks

    def summary_figures(self, trainer: Trainer) -> dict[str, float]:
        pool = self.pool
        own = len(pool.entries), sum(e.size for e in pool.entries), sum(e.phase for e in pool.entries), pool.dropped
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
            self.pool = Pool(self.rules, device, data.pad_value if data.mask_key else 0)
        self._data, self._fresh, self._rank, data.feeder = data, None, trainer.global_rank, self

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.rules.capacity < (batch_size := self._data.batch_size):  # only now, as a BatchSizeFinder may raise it
            raise ConfigError(f"ReplayBuffer's capacity={self.rules.capacity} is below {batch_size=}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        move_callback(trainer, self, 0)  # so that summaries and checkpoints see each step's push

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self.pool.push(outputs)
        rules, flags = self.rules, outputs["replay"]
        settles = rules.settle_steps is not None and "complete" in flags
        if self.pool.steps == 1 and rules.max_phase is None and not settles and "done" not in flags:
            warnings.warn(
                "Nothing can retire a ReplayBuffer entry, so fresh samples replace only dropped ones. Set max_phase, "
                "set settle_steps and return 'complete', or return 'done'.",
                stacklevel=1,
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        data = datamodule_of(trainer)
        if isinstance(data, DataModule):  # ranks use fresh samples up at their own rates
            state = self.pool.state_dict(contents=self.save_contents) | {"position": data.cursor.position}
            checkpoint[_KEY] = save_per_rank(trainer, state, _VERSION, large=True)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint and trainer.training:
            state = load_per_rank(trainer, checkpoint[_KEY], _VERSION, "replay buffer")
            if state is not None:
                self.pool.load_state_dict(state)
                self._data.cursor.position, self._fresh = state["position"], None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._data is not None:
            self._data.feeder = None
        self._data = self._fresh = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
