"""Each feature of Lightning gives the same with Feedline's DataModule and callbacks as with a `DataLoader` and none."""

import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch import callbacks as stock
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from feedline import callbacks
from feedline.datamodules import LMDBDataModule, SequenceDataModule
from feedline.media import Image
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import children
from support.ranks import on_two_ranks
from support.sources import write_clip

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(WeightAveraging|SWA|StochasticWeightAveraging|overfit|Skipping|dataloader_iter).*",
    "ignore::DeprecationWarning",
)


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head, self.lr = torch.nn.Linear(192, 4), torch.nn.Linear(4, 1), 0.01
        self.validated = []

    def forward(self, batch):
        return (self.head(self.backbone(batch["image"].flatten(1)))[:, 0] - batch["label"] / 20).square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch), batch_size=len(batch["index"]), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self(batch), batch_size=len(batch["index"]), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return batch["index"].tolist()

    def visualize(self, kind, batch):
        return Image(torch.full((2, 2), self(batch).sigmoid().item()))

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.lr, momentum=0.5)


class TakesIterator(Net):
    def training_step(self, dataloader_iter):
        return self(next(dataloader_iter)[0])


class CutsEpochs(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 4) else None


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad(), self.manual_backward(self(batch)), self.optimizers().step()


class Sharded(Net):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.backbone, FSDPModule):
            fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])


class Stock(LightningDataModule):
    def __init__(self, samples):
        super().__init__()
        self.samples, self.batch_size = samples, 2

    def train_dataloader(self):
        ranks = self.trainer.world_size  # or Lightning would shuffle
        return DataLoader(self.samples[self.trainer.global_rank :: ranks], batch_size=self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Writer(stock.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        model.validated.append(batch_indices)


def tuned(method, **options):
    def tune(trainer, model, data):
        found = getattr(Tuner(trainer), method)(model, datamodule=data, **options)
        return found if isinstance(found, int) else (found.results["loss"], model.lr)

    return tune


# A name, and what differs: the Trainer's options, the model's class, and what happens before `fit`.
FEATURES = {
    "nothing": lambda: {},
    "accumulation": lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
    "an accumulation schedule": lambda: {"callbacks": [stock.GradientAccumulationScheduler({1: 2})]},
    "bfloat16": lambda: {"precision": "bf16-mixed"},
    "float64": lambda: {"precision": "64-true"},
    "fast_dev_run": lambda: {"fast_dev_run": 2},
    "overfit_batches": lambda: {"overfit_batches": 2},
    "no validation": lambda: {"limit_val_batches": 0},
    "shares of the sets": lambda: {"limit_val_batches": 0.5, "limit_test_batches": 3},
    "timed validation": lambda: {"val_check_interval": timedelta(hours=1)},
    "a time limit": lambda: {"max_time": timedelta(hours=1), "min_steps": 3},
    "reloading": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "a profiler": lambda: {"profiler": "simple", "detect_anomaly": True, "inference_mode": False},
    "a progress bar": lambda: {"enable_progress_bar": True, "enable_model_summary": True},
    "monitors": lambda: {"logger": True, "callbacks": [stock.LearningRateMonitor(), stock.DeviceStatsMonitor()]},
    "early stopping": lambda: {"callbacks": [stock.EarlyStopping("val_loss", mode="max", patience=1)], "max_epochs": 9},
    "the best checkpoint": lambda: {"callbacks": [stock.ModelCheckpoint(monitor="val_loss", save_last=True)]},
    "weight averaging": lambda: {"callbacks": [stock.WeightAveraging()]},
    "EMA": lambda: {"callbacks": [stock.EMAWeightAveraging(decay=0.9)]},
    "SWA": lambda: {"callbacks": [stock.StochasticWeightAveraging(0.01, 1, 1)]},
    "fine-tuning": lambda: {"callbacks": [stock.BackboneFinetuning(1)]},
    "pruning": lambda: {"callbacks": [stock.ModelPruning("l1_unstructured", amount=0.2)]},
    "a prediction writer": lambda: {"callbacks": [Writer("epoch")]},
    "LearningRateFinder": lambda: {"callbacks": [stock.LearningRateFinder(1e-4, 0.02, 24)]},
    "BatchSizeFinder": lambda: {"callbacks": [stock.BatchSizeFinder(max_trials=2)], "stages": []},
    "Tuner.lr_find": lambda: {"before": tuned("lr_find", min_lr=1e-4, max_lr=0.02, num_training=24)},
    "Tuner.scale_batch_size": lambda: {"before": tuned("scale_batch_size", max_trials=2)},
    "a binary search": lambda: {"before": tuned("scale_batch_size", mode="binsearch")},
    "validating first": lambda: {"before": lambda trainer, *given: trainer.validate(*given, verbose=False)},
    "dataloader_iter": lambda: {"model": TakesIterator},
    "a cut epoch": lambda: {"model": CutsEpochs, "max_epochs": 2},
    "manual optimisation": lambda: {"model": Manual},
}
ON_TWO_RANKS = ["nothing", "accumulation", "weight averaging", "early stopping", "Tuner.lr_find", "manual optimisation"]


def outcome(path, feature, ours, **more):
    options = {"max_epochs": 3, "default_root_dir": f"{feature}-{ours}"} | FEATURES[feature]() | more
    data = LMDBDataModule(train=path, val=path, test=path, predict=path, batch_size=2, shuffle=False, std=255)
    added = [callbacks.GracefulStop(), callbacks.RandomState(), callbacks.SummarizeEvery(4, verbose=False)]
    added += [
        callbacks.ValidateEvery(10 // options.get("devices", 1)),
        callbacks.TestEvery(7),
        callbacks.EmptyCacheEvery(2),
    ]
    added += [callbacks.VisualizeEvery(9), callbacks.VisualizeEvery(9, kind="loss")]
    options["callbacks"] = [*options.get("callbacks", []), *(added if ours else [])]
    model, before = options.pop("model", Net)(), options.pop("before", lambda *_: None)
    stages = options.pop("stages", ["validate", "test", "predict"])
    data = data if ours else Stock(list(data.dataset("train")))
    trainer = quiet_trainer(use_distributed_sampler=False, **options)
    results = [before(trainer, model, data)]
    trainer.fit(model, data)
    weights = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    results += [plain(weights), trainer.global_step, data.batch_size]
    return [*results, *(getattr(trainer, stage)(model, datamodule=data) for stage in stages), model.validated]


def compare(path, feature, **more):
    assert outcome(path, feature, True, **more) == outcome(path, feature, False, **more), feature


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.sampled(8)
def test_on_one_device(databases, feature):
    compare(databases[20], feature)


def compare_on_two_ranks(path, strategy, features, folder):
    for feature in features:
        compare(path, feature, devices=2, strategy=strategy)


@pytest.mark.parametrize(
    ("strategy", "features"), [("ddp", ON_TWO_RANKS), ("ddp_find_unused_parameters_true", ["nothing"])]
)
@pytest.mark.slow
def test_on_two_ranks(databases, strategy, features, tmp_path):
    on_two_ranks(partial(compare_on_two_ranks, databases[20], strategy, features), tmp_path)


def compare_in_children(path, strategy):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    yield compare(path, "weight averaging", devices=2, strategy=strategy, stages=["test"])


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_on_ranks_that_the_trainer_starts(databases, strategy):
    assert children.results(compare_in_children, databases[20], strategy, seconds=240) == [None]


def with_a_sharded_model(databases, folder):
    options = {"devices": 2, "model": Sharded, "stages": []}
    ours, theirs = (
        outcome(databases[20], "nothing", each, strategy=ModelParallelStrategy(2, 1), **options)
        for each in (True, False)
    )
    assert ours == theirs


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard a model on a CPU")
@pytest.mark.slow
def test_with_a_sharded_model(databases, tmp_path):
    on_two_ranks(partial(with_a_sharded_model, databases), tmp_path)


def test_a_periodic_test_scores_the_averaged_weights(module):
    trainer = quiet_trainer(max_steps=8, callbacks=[callbacks.TestEvery(8), stock.WeightAveraging()])
    trainer.fit(model := Net(), module())
    during = trainer.callback_metrics["test_loss"].item()
    assert during == pytest.approx(trainer.test(model, module())[0]["test_loss"], rel=1e-6)


class Replayed(Probe):
    lr = 0.1

    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "replay": {"image": batch["image"] / 2}}


@pytest.mark.parametrize(
    ("finder", "batch_size"),
    [
        (partial(stock.LearningRateFinder, 1e-4, 0.01, 12, early_stop_threshold=None, update_attr=False), 4),
        (partial(stock.BatchSizeFinder, max_trials=3), 8),
    ],
)
def test_a_search_feeds_the_replay_buffer_and_leaves_no_trace(module, finder, batch_size):
    def trained(data, *more):
        quiet_trainer(max_steps=6, callbacks=[callbacks.ReplayBuffer(8, "image", max_phase=1), *more]).fit(
            model := Replayed(), data
        )
        return model.trained

    search = trained(module(), finder())
    assert search[-6:] == trained(module(batch_size=batch_size)) and len(set(search[:-6])) == len(search) - 6 > 6


@pytest.mark.filterwarnings("ignore:Total length of `list`")
def test_a_search_for_the_batch_size_may_change_the_buckets(tmp_path):
    for number in range(12):
        write_clip(tmp_path / f"{number}.wav", number)
    data = SequenceDataModule(train=tmp_path, bucket=True, batch_size=1)
    assert (
        Tuner(quiet_trainer(max_steps=2, limit_val_batches=0)).scale_batch_size(Probe(), datamodule=data, max_trials=3)
        == 8
    )


class Pairs(Probe):
    def training_step(self, batch, batch_idx):
        self.trained.append([each and plain(each) for each in batch.values()])
        return self.weight.square()


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize("sizes", [(20, 11), (11, 20)])
@pytest.mark.sampled(5)
def test_a_combined_loader_resumes_from_every_step(databases, mode, sizes):
    class Both(LMDBDataModule):
        def train_dataloader(self):
            other = LMDBDataModule(train=databases[sizes[1]], batch_size=4, pad=1)
            return CombinedLoader({"own": super().train_dataloader(), "other": other.train_dataloader()}, mode)

    def trained(checkpoint=None, **options):
        trainer = quiet_trainer(max_epochs=3, limit_val_batches=0, **options)
        trainer.fit(model := Pairs(), Both(train=databases[sizes[0]], batch_size=4), ckpt_path=checkpoint)
        return model.trained

    unbroken = trained(callbacks=[every_step("run")])
    for step in range(1, len(unbroken)):
        assert trained(f"run/{step}.ckpt") == unbroken[step:], step


@pytest.mark.parametrize("steps_per_epoch", [None, 3, 7])
@pytest.mark.sampled(2)
def test_a_loader_that_is_passed_alone_resumes(module, steps_per_epoch):
    def trained(checkpoint=None, **options):
        loader = module(steps_per_epoch=steps_per_epoch).train_dataloader()
        quiet_trainer(max_epochs=3, limit_val_batches=0, **options).fit(model := Probe(), loader, ckpt_path=checkpoint)
        return model.trained

    unbroken = trained(callbacks=[every_step("steps"), stock.ModelCheckpoint("epochs", save_top_k=-1)])
    for checkpoint in [*Path("steps").iterdir(), *Path("epochs").iterdir()]:
        assert trained(checkpoint) == unbroken[torch.load(checkpoint)["global_step"] :], checkpoint
