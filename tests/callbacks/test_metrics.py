import time

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, random_split
from torchmetrics import CatMetric, MetricCollection
from torchmetrics.classification import MulticlassPrecision, MulticlassRecall

from feedline.callbacks import SummarizeEvery, TestEvery, ValidateEvery
from feedline.testing.probe import quiet_trainer
from support.models import MemoryLogger, Noisy
from support.training import Recorder


@pytest.fixture
def named(module, databases):
    sets = {"big": databases[11], "small": databases[5]}
    return module(val=sets, test=sets)


def test_metrics_are_named_after_their_sets(named):
    logger = MemoryLogger()
    trainer = quiet_trainer(max_steps=6, callbacks=[ValidateEvery(3), TestEvery(2, start=4)], logger=logger)
    trainer.fit(model := Noisy(), named)
    assert logger.series("val_label/big") == {2: 5, 5: 5} and logger.series("val_label/small") == {2: 2, 5: 2}
    for metric in ("test_label", "test_metric"):
        assert logger.series(f"{metric}/big") == {3: 5, 5: 5} and logger.series(f"{metric}/small") == {3: 2, 5: 2}
    trainer.validate(model, named, verbose=False)
    assert trainer.callback_metrics["val_label/small"] == 2
    trainer.test(model, named, verbose=False)
    assert trainer.callback_metrics["test_label/big"] == 5


def test_a_single_named_set_leaves_training_metrics_alone(module, databases):
    trainer = quiet_trainer(max_steps=4, callbacks=[ValidateEvery(2)])
    trainer.fit(Noisy(), module(val={"clean": databases[5]}))
    assert {key for key in trainer.callback_metrics if "/" in key} == {"val_label/clean", "val_step/clean"}


@pytest.mark.parametrize("monitor", ["val_step/small", "test_step/small"])
@pytest.mark.parametrize("monitors_first", [False, True])
def test_monitors_act_on_fresh_values_only(named, tmp_path, monitor, monitors_first):
    saver = ModelCheckpoint(tmp_path, "{step}", monitor=monitor, mode="max", save_top_k=-1)
    monitors = [EarlyStopping(monitor, patience=2), saver]
    periods = ((4, 7), (3, 13)) if monitor.startswith("val") else ((3, 0), (4, 7))
    cadences = [ValidateEvery(*periods[0]), TestEvery(*periods[1])]
    trainer = quiet_trainer(max_steps=50, callbacks=monitors + cadences if monitors_first else cadences + monitors)
    trainer.fit(Noisy(), named)
    assert trainer.global_step == 16
    assert saver.best_k_models == {str(tmp_path / f"step={step}.ckpt"): step for step in (8, 12, 16)}
    assert "on_validation_end" not in vars(saver)


def test_a_test_metric_never_replaces_a_validation_metric_of_the_same_name(module):
    saver = ModelCheckpoint(monitor="label", mode="max")
    trainer = quiet_trainer(max_steps=6, callbacks=[ValidateEvery(4), TestEvery(3), saver])
    trainer.fit(Recorder(), module())
    assert saver.best_model_score == 2
    assert (trainer.callback_metrics["label"], trainer.callback_metrics["label/test"]) == (2, 5)


def test_a_mistyped_validation_monitor_fails_before_any_test(module):
    with pytest.raises(RuntimeError, match="val_labl"):
        quiet_trainer(max_steps=6, callbacks=[TestEvery(100), EarlyStopping("val_labl")]).fit(Noisy(), module())


def test_a_plateau_scheduler_steps_after_each_validation_only(module):
    class Plateau(Noisy):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": "val_step"}}

    quiet_trainer(max_steps=40, callbacks=[ValidateEvery(12)]).fit(model := Plateau(), module())
    assert (model.plateau.last_epoch, model.plateau.best, model.plateau.get_last_lr()) == (3, 36, [0.01])


def test_a_model_that_splits_its_own_data_at_every_setup_keeps_its_split(module):
    class SelfFed(Noisy):
        def setup(self, stage):
            self.training_part, self.test_part = random_split(module().dataset("train"), [12, 8])
            self.first_parts = getattr(self, "first_parts", (self.training_part, self.test_part))

        def train_dataloader(self):
            return DataLoader(self.training_part, 4)

        def test_dataloader(self):
            return DataLoader(self.test_part, 4)

    trainer = quiet_trainer(max_steps=2, limit_val_batches=0, callbacks=[TestEvery(2)])
    trainer.fit(model := SelfFed(), None)
    assert (model.training_part, model.test_part) == model.first_parts
    assert trainer.callback_metrics["test_label"] == sum(model.test_part.indices) / 8


class Thorough(Noisy):
    def __init__(self):
        super().__init__()
        self.scores = MetricCollection([MulticlassPrecision(3), MulticlassRecall(3)])
        self.kept = CatMetric()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"label": batch["label"] + (100 if self.trainer.testing else 0)}

    def test_step(self, batch, batch_idx):
        labels = batch["label"].float()
        self.scores.update(batch["index"] // 4, batch["index"] % 3)
        self.kept.update(labels)
        self.log_dict(self.scores)
        self.log("weighted", labels.mean(), batch_size=1)
        self.log("total", labels.sum(), reduce_fx="sum")
        self.log("most", labels.max(), reduce_fx=torch.max, logger=False)

    def on_test_epoch_end(self):
        self.log("median", self.kept.compute().median())


@pytest.mark.parametrize("limit", [1.0, 2, 0.7])
def test_test_every_agrees_with_trainer_test(module, limit):
    logger = MemoryLogger()
    trainer = quiet_trainer(max_steps=4, limit_test_batches=limit, callbacks=[TestEvery(2)], logger=logger)
    trainer.fit(Thorough(), module())
    (expected,) = quiet_trainer(limit_test_batches=limit).test(Thorough(), module(), verbose=False)
    assert len(expected) == 5 and expected["weighted"] > 100
    assert logger.rows[0][1] == logger.rows[1][1] == pytest.approx({f"{key}/test": v for key, v in expected.items()})
    assert trainer.callback_metrics["most/test"] == (110 if limit == 1 else 107)


def test_another_datamodule(module):
    class Foreign(LightningDataModule):
        def setup(self, stage):
            setattr(self, stage, DataLoader(module().dataset("train" if stage == "fit" else stage), 4))

        def train_dataloader(self):
            return self.fit

        def val_dataloader(self):
            return {"a": self.fit, "b": self.fit}

        def test_dataloader(self):
            return self.test

    logger = MemoryLogger()
    callbacks = [ValidateEvery(7), TestEvery(7), SummarizeEvery(7)]
    quiet_trainer(max_steps=7, callbacks=callbacks, logger=logger).fit(Noisy(), Foreign())
    assert [logger.series(key) for key in ("val_label/b", "test_label", "summary/passes")] == [
        {6: 9.5},
        {6: 5},
        {6: 1.4},
    ]


def test_the_summary_counts_real_passes(module):
    logger = MemoryLogger()
    trainer = quiet_trainer(max_steps=12, limit_train_batches=2, callbacks=[SummarizeEvery(6)], logger=logger)
    trainer.fit(Noisy(), module())
    assert logger.series("summary/passes") == {5: 1.2, 11: 2.4}


def test_the_summary_splits_time_between_loading_and_training(module, monkeypatch, capsys):
    clock = [0.0]

    def spend(seconds, result=None):
        clock[0] += seconds
        return result

    class Slow(Noisy):
        def on_before_backward(self, loss):
            spend(1)

        def on_validation_start(self):
            spend(1000)

        on_test_start = on_validation_start

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    logger = MemoryLogger()
    data = module(num_workers=0, transform=lambda batch, _: spend(3 if clock[0] < 5000 else 0, batch))
    callbacks = [TestEvery(2), SummarizeEvery(7)]
    quiet_trainer(max_steps=14, callbacks=callbacks, logger=logger).fit(Slow(), data)
    assert logger.series("summary/data_wait_share") == {6: 18 / 25, 13: 0}
    assert logger.series("summary/samples_per_second") == {6: 28 / 25, 13: 4}
    first, second = capsys.readouterr().out.splitlines()
    assert (
        "bottleneck" in first
        and second == "Step 14: 4 samples a second, 2.80 passes, 0.0% waiting for data (loading keeps up)"
    )
