"""With the other tests here, these pin what `feedline.lightning_internals` says about callbacks."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from feedline import ConfigError
from feedline.callbacks import EmptyCacheEvery, RandomState, SummarizeEvery, TestEvery, ValidateEvery, VisualizeEvery
from feedline.testing.probe import quiet_trainer
from support.models import MemoryLogger, Noisy
from support.training import Recorder


class CountedEmptying(EmptyCacheEvery):
    def fire(self, trainer, pl_module, batch):
        super().fire(trainer, pl_module, batch)
        pl_module.calls.setdefault("emptied", []).append(pl_module.global_step)


def cadences(steps, start=0):
    drawn = VisualizeEvery(steps, start, kind="blank")
    return [ValidateEvery(steps, start), TestEvery(steps, start), drawn, CountedEmptying(steps, start)]


def firings(model, updates_a_step=1):
    """The steps at which all four fired."""
    drawn = sorted({step for step, _ in model.calls["visualize"][1:]})  # the first is the trial
    assert model.calls["validation"] == model.calls["test"] == model.calls.get("emptied", []) == drawn
    return [step / updates_a_step for step in drawn]


@pytest.mark.parametrize(
    ("cadence", "options", "expected"),
    [
        ((1,), {"max_steps": 6}, [1, 2, 3, 4, 5, 6]),
        ((4, 6), {"max_steps": 17}, [8, 12, 16]),
        ((4, 8), {"max_epochs": 3}, [8, 12]),
        ((12,), {"max_epochs": 5}, [12, 24]),
        ((3,), {"max_steps": 10, "accumulate_grad_batches": 3}, [3, 6, 9]),
        ((3,), {"max_epochs": 2, "val_check_interval": 2, "enable_progress_bar": True}, [3, 6, 9]),
        ((3,), {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}, [3, 6, 9]),
        ((1000,), {"fast_dev_run": True}, [1]),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_firing_steps(module, cadence, options, expected):
    model = Noisy()
    quiet_trainer(callbacks=cadences(*cadence), **options).fit(model, module())
    assert firings(model) == expected


@pytest.mark.parametrize(("update_every", "expected"), [(1, [6, 9, 12, 15, 18]), (2, [6, 9])])
def test_two_optimizers_make_one_step(module, update_every, expected):
    model = Noisy(optimizers=2, update_every=update_every)
    quiet_trainer(callbacks=cadences(3, 4), max_epochs=4).fit(model, module())
    assert firings(model, updates_a_step=2) == expected


def test_steps_are_counted_across_a_resume_where_optimizers_take_turns(module, tmp_path):
    class Uneven(Noisy):
        def optimizers(self):
            both = super().optimizers()
            return both if self.trainer.fit_loop.total_batch_idx % 5 == 4 else both[:1]

    trainer = quiet_trainer(callbacks=[EmptyCacheEvery(100)], max_epochs=2)
    trainer.fit(Uneven(optimizers=2), module())
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert torch.load(tmp_path / "saved.ckpt")["feedline_cadence"] == {"version": 1, "step": 10, "global_step": 12}
    model = Uneven(optimizers=2)
    quiet_trainer(callbacks=cadences(4), max_epochs=4).fit(model, module(), ckpt_path=tmp_path / "saved.ckpt")
    assert firings(model) == [14, 19, 24]  # steps 12, 16 and 20


@pytest.mark.parametrize("length", [{"max_steps": 20}, {"max_epochs": 4}], ids=str)
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": True}], ids=str)
@pytest.mark.parametrize("period", [3, 5])
@pytest.mark.sampled(5)
def test_a_resume_keeps_the_cadence_the_x_axis_and_the_weights(module, tmp_path, length, when, period):
    def run(seed, callbacks, checkpoint=None):
        model, logger = Noisy(), MemoryLogger()
        seed_everything(seed)
        callbacks = [*cadences(period, 4), *callbacks]
        quiet_trainer(callbacks=callbacks, logger=logger, **length).fit(model, module(seed=0), ckpt_path=checkpoint)
        return model, logger

    saver = ModelCheckpoint(tmp_path, "{step}", auto_insert_metric_name=False, save_top_k=-1, **when)
    unbroken, _ = run(0, [saver])
    files = [file for file in tmp_path.glob("*.ckpt") if int(file.stem) < 18]
    assert len(files) >= 3
    for file in files:
        resumed, logger = run(1, [], file)
        later = [step for step in firings(unbroken) if step > int(file.stem)]
        was_due = "every_n_train_steps" in when and int(file.stem) in firings(unbroken)
        validated = [int(file.stem), *later] if was_due else later
        assert resumed.calls["validation"] == validated, file.name
        resumed.calls["validation"] = later
        assert firings(resumed) == later, file.name
        assert logger.series("val_step") == {step - 1: step for step in validated}, file.name
        assert logger.series("test_step") == {step - 1: step for step in later}, file.name
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_with_random_state_validation_does_not_change_training(module):
    def trained(*callbacks):
        model = Noisy()
        seed_everything(0)
        quiet_trainer(max_steps=4, callbacks=list(callbacks)).fit(model, module())
        return model.net[1].weight

    assert torch.equal(trained(RandomState(), ValidateEvery(1)), trained(RandomState(), ValidateEvery(3)))
    assert not torch.equal(trained(ValidateEvery(1)), trained(ValidateEvery(3)))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_watching_leaves_the_weights_bit_identical(module, plain, accumulate):
    def run(watched):
        model, data = Noisy(), module()
        loaders = {
            split: DataLoader(data.dataset(split), 4, shuffle=split != "val") for split in ("train", "val", "test")
        }
        tester = TestEvery(2, dataloaders=loaders["test"] if plain else None)
        watchers = [tester, VisualizeEvery(3), VisualizeEvery(1, kind="blank"), SummarizeEvery(2)]
        seed_everything(0)
        trainer = quiet_trainer(max_steps=12, accumulate_grad_batches=accumulate, callbacks=watchers if watched else [])
        trainer.fit(model, *([loaders["train"], loaders["val"]] if plain else [data]))
        return model

    watched, alone = run(True), run(False)
    assert len(watched.calls["test"]) == 6 and len(list(Path("media").rglob("*.png"))) > 30
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), rtol=0, atol=0)
    assert watched.labels.compute() == alone.labels.compute()
    assert watched.net.training and not watched.frozen.training and "log" not in vars(watched)


def test_the_default_checkpoint_holds_the_last_step(module):
    quiet_trainer(callbacks=[ValidateEvery(4)], max_steps=7, enable_checkpointing=True).fit(Noisy(), module())
    assert [torch.load(file)["global_step"] for file in Path("checkpoints").iterdir()] == [7]


def test_callbacks_serve_a_second_trainer(module):
    callbacks = cadences(3)
    for steps in (4, 7):
        model = Noisy()
        quiet_trainer(callbacks=callbacks, max_steps=steps).fit(model, module())
    assert firings(model) == [3, 6]


class Untestable(Recorder):
    test_step = Recorder.__base__.test_step


class OneTestSet(Noisy):
    def test_step(self, batch, batch_idx):
        pass


class Wrong(Noisy):
    def visualize(self, kind, batch):
        return {"tensor": batch["image"]}[kind]


@pytest.mark.parametrize(
    ("callbacks", "model", "options", "message"),
    [
        (lambda: [ValidateEvery(0)], Noisy, {}, "ValidateEvery's steps must be at least 1"),
        (lambda: [SummarizeEvery(0.5)], Noisy, {}, "whole number"),
        (lambda: [TestEvery(5, start=-1)], Noisy, {}, "start must be at least 0"),
        (lambda: [ValidateEvery(5)], Noisy, {"val": None}, "nothing to run"),
        (lambda: [TestEvery(5)], Noisy, {"test": None}, "no test data"),
        (lambda: [TestEvery(5)], Untestable, {}, "needs a test_step"),
        (lambda: [TestEvery(5, dataloaders={"a": [], "b": []})], OneTestSet, {}, "dataloader_idx"),
        (lambda: [TestEvery(5, dataloaders=TensorDataset(torch.ones(3)))], Noisy, {}, "bare dataset"),
        (lambda: [VisualizeEvery(5, test=True)], Noisy, {"test": None}, "no test data"),
        (lambda: [VisualizeEvery(5, kind="mesh")], Recorder, {}, "to define visualize"),
        (lambda: [VisualizeEvery(5, kind="mesh")], Noisy, {}, "draws nothing for the kind 'mesh'"),
        (lambda: [VisualizeEvery(5, kind="mesh")], Wrong, {}, "failed in a trial.*KeyError"),
        (lambda: [VisualizeEvery(5, kind="tensor")], Wrong, {}, r"holds \['Tensor'\]"),
        (lambda: [VisualizeEvery(5), VisualizeEvery(7)], Noisy, {}, "more than one VisualizeEvery"),
    ],
)
def test_mistakes_are_errors_before_the_first_step(module, callbacks, model, options, message):
    trainer = None
    with pytest.raises(ConfigError, match=message):
        trainer = quiet_trainer(max_steps=10, callbacks=callbacks())
        trainer.fit(model(), module(**options))
    assert trainer is None or (trainer.global_step == 0 and trainer.limit_val_batches == 1.0)
