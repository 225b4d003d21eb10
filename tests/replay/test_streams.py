"""`fresh`, `keep` and `reservoir` through a Trainer, and resuming with them."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from feedline import ConfigError
from feedline.callbacks import ReplayBuffer, ValidateEvery
from feedline.datamodules import DatasetDataModule
from feedline.testing import plain
from feedline.testing.probe import quiet_trainer
from support.chains import Rehearser, SetDataModule
from support.ranks import on_two_ranks
from support.training import builder_threads

SIZES = [1, 2, 0, 4, 3, 12, 1, 5, 2, 2, 3, 1, 4]
OPTIONS = {
    "fresh": {"fresh": True, "max_phase": 1},
    "reservoir": {"reservoir": True},
    "prioritized": {"prioritized": True, "alpha": 0.7, "beta": 0.5, "max_phase": 2, "mean_size": 4},
    "all": {"fresh": True, "reservoir": True, "prioritized": True, "keep": True, "max_phase": 4},
}


def sets(**options):
    return SetDataModule(**{"train": SIZES, "val": [1] * 3, "batch_size": 3, "num_workers": 1} | options)


def fit(options, *callbacks, checkpoint=None, **trainer):
    model, buffer = Rehearser(), ReplayBuffer(7, max_size=9, **options)
    quiet_trainer(**{"max_steps": 12, "callbacks": [*callbacks, buffer]} | trainer).fit(
        model, sets(), ckpt_path=checkpoint
    )
    return model


def saver(folder):
    return ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, every_n_train_steps=1)


def task(first, **fields):
    samples = [{"number": first + each, "state": torch.zeros(2)} | fields for each in range(40)]
    return DatasetDataModule(train=samples, batch_size=4, num_workers=0)


def numbers_in(buffer):
    return sorted(int(entry.fields["number"]) for entry in buffer.pool.entries)


@pytest.mark.parametrize("name", ["fresh", "all"])
def test_fresh_batches_are_the_datas_own_whatever_refills_and_hooks_take(name):
    class Peek(Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    model, loader = fit(OPTIONS[name], Peek(), max_steps=10), sets().train_dataloader()
    assert model.shown == plain([*loader, *loader]) and model.seen == fit(OPTIONS[name], max_steps=10).seen
    assert not builder_threads()


def test_evaluation_batches_have_the_keys_of_training_batches():
    model = fit(OPTIONS["all"], ValidateEvery(2), max_steps=2)
    assert list(model.evaluated) == [key for key, _ in model.seen[0]]
    assert model.evaluated["weight"].tolist() == [1] * 3 and model.evaluated["fresh_name"] == model.evaluated["name"]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(2)
def test_every_checkpoint_resumes_to_the_unbroken_run(name, tmp_path):
    class InMidStep(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 6:
                trainer.save_checkpoint(tmp_path / "begun.ckpt")

    unbroken = fit(OPTIONS[name], saver(tmp_path), InMidStep())
    for step in ("1", "2", "5", "begun", "9"):
        resumed = fit(OPTIONS[name], checkpoint=tmp_path / f"{step}.ckpt")
        assert resumed.seen == unbroken.seen[-len(resumed.seen) :] and torch.equal(resumed.weight, unbroken.weight)


def test_options_may_be_turned_on_when_resuming(tmp_path):
    fit({"max_phase": 4}, saver(tmp_path), max_steps=3)
    first = dict(fit(OPTIONS["all"], checkpoint=tmp_path / "3.ckpt", max_steps=4).seen[0])
    assert first["weight"] == plain(torch.ones(3)) and first["phase"] != plain(torch.zeros(3, dtype=torch.int64))


def test_raising_max_steps_goes_on_as_one_run():
    model, data = Rehearser(), sets()
    trainer = quiet_trainer(max_steps=5, callbacks=[ReplayBuffer(7, max_size=9, **OPTIONS["fresh"])])
    trainer.fit(model, data)
    trainer.fit_loop.epoch_loop.max_steps = 12
    trainer.fit(model, data)
    assert model.seen == fit(OPTIONS["fresh"]).seen


def on_each_rank(folder):
    options = {"devices": 2, "strategy": "ddp"}
    models = [
        fit(OPTIONS["all"], saver(folder), **options),
        fit(OPTIONS["all"], checkpoint=folder / "5.ckpt", **options),
    ]
    return [(model.seen, model.weight.item()) for model in models]


@pytest.mark.slow
def test_two_ranks_resume_exactly(tmp_path):
    ranks = on_two_ranks(on_each_rank, tmp_path)
    assert ranks[0][0][0] != ranks[1][0][0]
    assert all(resumed == (seen[5:], weight) for (seen, weight), resumed in ranks)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_kept_reservoir_shares_its_places_between_tasks(fresh):
    buffer = ReplayBuffer(30, fresh=fresh, keep=True, reservoir=True)
    for first in (0, 100):
        quiet_trainer(max_steps=100, callbacks=[buffer]).fit(Rehearser(), task(first))
    assert len(numbers := numbers_in(buffer)) == 30 and 8 <= sum(number < 100 for number in numbers) <= 22


def test_one_pass_puts_no_sample_in_a_reservoir_twice_nor_what_the_model_changed():
    class Overwriter(Rehearser):
        def training_step(self, batch, batch_idx):
            batch["fresh_number"].fill_(-1)
            return super().training_step(batch, batch_idx)

    buffer = ReplayBuffer(30, fresh=True, reservoir=True)
    quiet_trainer(max_epochs=1, callbacks=[buffer]).fit(Overwriter(), task(0))
    assert len(set(numbers := numbers_in(buffer))) == 30 and min(numbers) >= 0


@pytest.mark.parametrize("keep", [False, True])
def test_only_keep_carries_entries_into_the_next_fit(keep):
    buffer = ReplayBuffer(10, fresh=True, keep=keep)
    for first in (0, 100):
        quiet_trainer(max_steps=2, callbacks=[buffer]).fit(Rehearser(), task(first))
    assert {number < 100 for number in numbers_in(buffer)} == {keep}


def test_a_tuners_trials_leave_nothing_in_a_kept_buffer():
    def run(tunes):
        model, data = Rehearser(), sets()
        trainer = quiet_trainer(max_steps=4, callbacks=[ReplayBuffer(7, max_size=9, **OPTIONS["all"])])
        if tunes:
            Tuner(trainer).lr_find(model, datamodule=data, num_training=5, update_attr=False)
        trainer.fit(model, data)
        return model.seen[-4:]

    assert run(tunes=True) == run(tunes=False)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"task": 1}, "has the fields .*'task'"),
        ({"state": torch.zeros(3)}, r"'state' rows of torch.float32 \(3,\), but .* \(2,\)"),
        ({"state": torch.zeros(2, dtype=torch.uint8)}, "'state' rows of torch.uint8"),
    ],
)
def test_fields_that_change_between_kept_fits_are_named(fields, message):
    buffer = ReplayBuffer(8, fresh=True, keep=True)
    quiet_trainer(max_steps=1, callbacks=[buffer]).fit(Rehearser(), task(0))
    before = numbers_in(buffer)
    with pytest.raises(ConfigError, match=f"{message}.*With keep=True"):
        quiet_trainer(max_steps=1, callbacks=[buffer]).fit(Rehearser(), task(100, **fields))
    assert numbers_in(buffer) == before


@pytest.mark.parametrize(("option", "name"), [("fresh", "fresh_state"), ("prioritized", "weight")])
def test_a_field_with_a_name_that_an_option_needs_is_refused(option, name):
    with pytest.raises(ConfigError, match=f"uses the names .'{name}'. itself"):
        quiet_trainer(max_steps=1, callbacks=[ReplayBuffer(8, **{option: True})]).fit(Rehearser(), task(0, **{name: 1}))
