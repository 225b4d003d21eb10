"""Stopping beside callbacks that act on epochs, and in a model whose steps are not counted."""

import signal

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch import callbacks as stock

from feedline.callbacks import GracefulStop
from feedline.testing import plain
from feedline.testing.probe import quiet_trainer
from support.signals import SignalIn


class Layered(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4), torch.nn.BatchNorm1d(4))
        self.head, self.dropout = torch.nn.Linear(4, 1), torch.nn.Dropout()

    def training_step(self, batch, batch_idx):
        images = torch.cat([each["image"] for each in batch]) if isinstance(batch, list) else batch["image"]
        return (self.head(self.dropout(self.backbone(images))) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("worse", float(self.global_step), batch_size=1)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which makes the loaders before the checkpoint is restored
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.05, momentum=0.5)


class Freezes(Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            model.backbone.requires_grad_(False), model.dropout.eval()
        model.head.bias.data *= 0.5


BESIDE = {
    "an accumulation schedule": lambda: [stock.GradientAccumulationScheduler({1: 2})],
    "SWA": lambda: [stock.StochasticWeightAveraging(0.01, 2, 2)],
    "fine-tuning": lambda: [stock.BackboneFinetuning(1)],
    "epoch hooks": lambda: [Freezes()],
    "early stopping": lambda: [stock.EarlyStopping("worse", patience=1)],
    "loaders without their DataModule": lambda: [],
}


@pytest.mark.filterwarnings("ignore:.*(SWA|scheduler|params to be frozen)", "ignore:You defined a `validation_step`")
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": 3, "max_steps": 99}], ids=["epochs", "steps"])
@pytest.mark.parametrize("name", BESIDE)
@pytest.mark.sampled(9)
def test_a_stop_at_every_step_beside_what_acts_on_epochs(module, databases, name, limit):
    def run(*callbacks, checkpoint=None):
        data = (
            module()
            if BESIDE[name]()
            else [module().train_dataloader(), module(train=databases[11]).train_dataloader()]
        )
        trainer = quiet_trainer(callbacks=[*callbacks, GracefulStop("at.ckpt"), *BESIDE[name]()], **limit)
        trainer.fit(model := Layered(), data, ckpt_path=checkpoint)
        return plain(model.state_dict()), trainer.global_step, trainer.current_epoch

    expected = run()
    for step in range(1, min(expected[1], 15)):
        with pytest.raises(SystemExit):
            run(SignalIn("on_before_backward", step))
        assert run(checkpoint="at.ckpt") == expected, step


class StepsUnseen(Layered):
    """Steps its optimizer behind Lightning's back, after every third batch of the run."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx).backward()
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            self.trainer.optimizers[0].step()
            self.zero_grad()


@pytest.mark.parametrize("batches", [1, 2], ids=["inside an epoch", "at its end"])
def test_a_signal_is_acted_on_though_the_step_count_stands_still(module, batches):
    class Sender(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.fit_loop.total_batch_idx + 1 == batches:
                signal.raise_signal(signal.SIGTERM)

    def run(*callbacks, checkpoint=None):
        options = {"max_epochs": 3, "limit_train_batches": 2, "limit_val_batches": 0}
        trainer = quiet_trainer(callbacks=[*callbacks, GracefulStop("at.ckpt")], **options)
        trainer.fit(model := StepsUnseen(), module(), ckpt_path=checkpoint)
        return plain(model.state_dict())

    with pytest.raises(SystemExit):
        run(Sender())
    assert torch.load("at.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"] == batches
    assert run(checkpoint="at.ckpt") == run()
