"""After a resume with other steps, a Trainer's epoch and a loop's still end with the last unseen sample."""

from itertools import islice
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from feedline.datamodules import SequenceDataModule
from feedline.testing.probe import quiet_trainer
from support.ranks import on_two_ranks
from support.speech import Listener, clips

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint was trained on other")
NAMES = sorted(map(str, range(24)))


class ByEpoch(Listener):
    def __init__(self):
        super().__init__()
        self.epochs, self.validated = [[], []], []

    def training_step(self, batch, batch_idx):
        self.epochs[self.current_epoch] += batch["name"]
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.validated.append(sum(map(len, self.epochs)))


def fit(options, checkpoint=None, saver=None, **trainer):
    data = SequenceDataModule(train="clips", val="held", eval_batch_size=2, num_workers=0, **options)
    callbacks = [saver] if saver else []
    quiet_trainer(max_epochs=2, num_sanity_val_steps=0, callbacks=callbacks, **trainer).fit(
        model := ByEpoch(), data, ckpt_path=checkpoint
    )
    return model


def first_run(**saving):
    """Six steps of four samples make an epoch."""
    clips(Path("clips"), 24), clips(Path("held"), 2, "held")
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)
    return fit({"bucket": True, "batch_size": 4}, saver=saver).epochs[0]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("options", [{"max_batch_steps": 120}, {"max_batch_steps": 900}, {"max_batch_steps": 9000}])
@pytest.mark.parametrize(
    ("step", "saving"),
    [
        *((step, {"every_n_train_steps": 1}) for step in (1, 5, 6)),
        (6, {"save_on_train_epoch_end": True}),
        (6, {"save_on_train_epoch_end": False}),
    ],
)
def test_each_of_the_trainers_epochs_holds_each_sample_once(options, step, saving):
    seen = first_run(**saving)[: 4 * step]
    model = fit(options, f"saved/step={step}.ckpt")
    assert [sorted(seen + model.epochs[0]), sorted(model.epochs[1])] == [NAMES, NAMES]
    assert set(model.validated) - {0} == {24 - len(seen), 48 - len(seen)} - {0}


def resumed_on_two(folder):
    return fit({"max_batch_steps": 200, "speeds": (0.9, 1)}, "saved/step=2.ckpt", devices=2, strategy="ddp").epochs


@pytest.mark.slow
def test_one_ranks_epoch_is_finished_by_two():
    seen = first_run(every_n_train_steps=1)[:8]
    ours, theirs = on_two_ranks(resumed_on_two, Path.cwd())
    assert sorted(seen + ours[0] + theirs[0]) == NAMES == sorted(set(ours[1] + theirs[1]))


def test_a_loader_that_is_restored_by_itself():
    before, now = (
        SequenceDataModule(train=folder, max_batch_steps=budget).train_dataloader()
        for folder in [clips(Path("clips"), 24)]
        for budget in (400, 120)
    )
    seen = list(islice(before, 2))
    now.load_state_dict(before.state_dict())
    assert sorted(name for batch in [*seen, *now] for name in batch["name"]) == NAMES


@pytest.mark.parametrize("batch_size", [1, 5, 16])
def test_without_buckets_too(batch_size):
    clips(Path("clips"), 24), clips(Path("held"), 2, "held")
    first = fit({"batch_size": 4}, saver=ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=4))
    resumed = fit({"batch_size": batch_size}, "saved/step=4.ckpt")
    assert resumed.epochs == [first.epochs[0][16:], first.epochs[1]] and resumed.validated == [8, 32]
