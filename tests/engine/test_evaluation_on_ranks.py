"""An ordinary model, evaluated on several ranks, scores each sample once."""

from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import distributed
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryPrecision

from feedline import ConfigError
from feedline.callbacks import TestEvery, ValidateEvery
from feedline.datamodules import LMDBDataModule, SequenceDataModule
from feedline.delivery.repeats import is_repeat
from feedline.testing.probe import quiet_trainer
from support.lmdbs import random_images, write_datums
from support.models import MemoryLogger
from support.ranks import on_ranks

SIZES = range(2, 21)
CLIP_LENGTHS = [90, 20, 80, 20, 30, 20, 95, 20, 70, 85, 90]


def score(index):
    return (index + 1.0) ** 2


def true_scores(indices, stepped="stepped_epoch"):
    indices = np.array(indices)
    scores = score(indices)
    means = dict.fromkeys(["plain", "counted", stepped, "metric"], scores.mean())
    return means | {
        "sum": scores.sum(),
        "most": -scores.min(),
        "least": scores.min(),
        "accuracy": np.mean((indices % 3 == 0) == (indices % 2 == 0)),
        "precision": np.mean(indices[indices % 3 == 0] % 2 == 0),
    }


class Ordinary(LightningModule):
    """Scores in each of the usual ways, and runs collectives in each step."""

    def __init__(self, sets=1):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        self.means = torch.nn.ModuleList(MeanMetric() for _ in range(sets))
        self.groups = torch.nn.ModuleList(
            MetricCollection({"accuracy": BinaryAccuracy(), "precision": BinaryPrecision()}) for _ in range(sets)
        )
        self.kept = CatMetric()
        self.outputs = {"scores": []}
        self.steps = []

    def training_step(self, batch, batch_idx):
        return self.layer(torch.ones(2)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.layer(torch.ones(2))
        world_size = self.trainer.world_size
        assert self.all_gather(torch.tensor(batch_idx)).tolist() == [batch_idx] * world_size
        distributed.all_reduce(present := torch.ones(1))
        assert present == world_size
        index = batch.pop("index")
        self.steps.append((index.tolist(), is_repeat(self.trainer)))
        return index

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("plain", score(batch["index"]).mean(), sync_dist=True)
        index = self.predict_step(batch, batch_idx)
        scores = score(index)
        self.log("counted", scores.mean(), batch_size=len(index), sync_dist=True)
        self.log("stepped", scores.mean(), batch_size=len(index), on_step=True, sync_dist=True)
        self.log("sum", scores.sum(), reduce_fx="sum", sync_dist=True)
        self.log("most", -scores.min(), reduce_fx="max", sync_dist=True)
        self.log("least", scores.min(), reduce_fx="min", sync_dist=True)
        self.means[dataloader_idx](scores)
        self.log("metric", self.means[dataloader_idx])
        self.groups[dataloader_idx].update(index % 3 == 0, index % 2 == 0)
        self.log_dict(self.groups[dataloader_idx])
        self.kept.update(index)
        self.outputs["scores"].append(scores)

    def on_validation_epoch_end(self):
        scores = torch.cat(self.outputs["scores"])
        self.log("collected", scores.mean(), sync_dist=True, batch_size=len(scores) if len(self.means) > 1 else None)
        self.log("kept", float(len(self.kept.compute())), sync_dist=True)
        self.outputs["scores"].clear()
        self.kept.reset()

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self):
        self.on_validation_epoch_end()


class Brief(Ordinary):
    """Logs little, as each value costs the ranks several exchanges."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("plain", score(batch["index"]).mean(), sync_dist=True)
        self.means[0].update(score(self.predict_step(batch, batch_idx)))
        self.log("metric", self.means[0])

    def on_validation_epoch_end(self):
        pass


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batches = []

    def write_on_batch_end(self, trainer, model, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        assert prediction.tolist() == batch_indices
        self.batches.append(batch_indices)

    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        self.epoch = [batch for batches in batch_indices for batch in batches]


def of_all_ranks(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def joined(batches):
    """The indices in all the ranks' batches."""
    return sorted(index for each in of_all_ranks(batches) for batch in each for index in batch)


def trainer_on(world_size, **options):
    return quiet_trainer(**{"devices": world_size, "strategy": "ddp", "num_sanity_val_steps": 0} | options)


def images(folder, sizes, batch_size):
    sets = {f"set{size}": folder / str(size) for size in sizes}
    sets = sets if len(sizes) > 1 else folder / str(sizes[0])
    roles = dict.fromkeys(["val", "test", "predict"], sets)
    return LMDBDataModule(train=folder / "20", **roles, batch_size=batch_size, num_workers=0)


def check_scores(found, sets, *, periodic=False, brief=False):
    """`sets` gives the indices that should count, by what is added to that set's keys."""
    pooled = score(np.concatenate([*sets.values()]))
    expected = {"collected": pooled.mean(), "kept": len(pooled)}
    for ending, indices in sets.items():
        scores = true_scores(indices, "stepped" if periodic else "stepped_epoch")
        expected |= {name + ending: value for name, value in scores.items()}
    if brief:
        expected = {name: expected[name] for name in ("plain", "metric")}
    suffix = "/test" if periodic else ""
    assert {key: float(found[key + suffix]) for key in expected} == pytest.approx(expected, rel=1e-5)


def check_steps(model, sizes):
    assert len(set(of_all_ranks(len(model.steps)))) == 1
    counted = [batch for batch, repeated in model.steps if not repeated]
    assert joined(counted) == sorted(index for size in sizes for index in range(size))
    model.steps.clear()


def check_every_stage(make_trainer, data, sizes, make_model=Ordinary):
    several, check = len(sizes) > 1, partial(check_scores, brief=make_model is Brief)
    numbered = {f"/dataloader_idx_{number}" if several else "": range(size) for number, size in enumerate(sizes)}
    model, trainer = make_model(len(sizes)), make_trainer(callbacks=[writer := Writer()])
    for evaluate in (trainer.validate, trainer.test):
        results = evaluate(model, data, verbose=False)
        check({key: value for result in results for key, value in result.items()}, numbered)
        check_steps(model, sizes)

    returned = trainer.predict(model, data)
    batches = [batch.tolist() for each in (returned if several else [returned]) for batch in each]
    assert batches == writer.batches == writer.epoch
    assert joined(batches) == sorted(index for size in sizes for index in range(size))
    check_steps(model, sizes)

    named = {f"/set{size}" if several else "": range(size) for size in sizes}
    trainer = make_trainer(max_steps=1, num_sanity_val_steps=1, callbacks=[ValidateEvery(1), TestEvery(1)])
    trainer.fit(make_model(len(sizes)), data)
    check(trainer.callback_metrics, named)
    check(trainer.callback_metrics, named, periodic=True)


def check_size(world_size, folder, size, batch_size, make_model=Ordinary):
    check_every_stage(partial(trainer_on, world_size), images(folder, [size], batch_size), [size], make_model)


def check_several_sets(world_size, folder):
    sizes = [7, 3, 5]
    check_every_stage(partial(trainer_on, world_size), images(folder, sizes, 1), sizes)


class ScoresFirstSet(Ordinary):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dataloader_idx == 0:
            self.outputs["scores"].append(score(batch["index"]))

    def on_validation_epoch_end(self):
        self.log("first", torch.cat(self.outputs["scores"]).mean(), sync_dist=True)


def check_a_mean_of_one_set_among_several(world_size, folder):
    def validated(data):
        return trainer_on(world_size).validate(ScoresFirstSet(), data, verbose=False)[0]["first"]

    def tested_in_training(data):
        trainer = trainer_on(world_size, max_steps=1, limit_val_batches=0, callbacks=[TestEvery(1)])
        trainer.fit(ScoresFirstSet(), data)
        return float(trainer.callback_metrics["first/test"])

    for evaluate in (validated, tested_in_training):
        assert evaluate(images(folder, [6, 12], 2)) == pytest.approx(score(np.arange(6)).mean())
        with pytest.raises(ConfigError, match=r"self.log\('first'\) at the epoch's end .* batch_size="):
            evaluate(images(folder, [5, 12], 2))


def check_budgets(world_size, folder):
    for budget in (100, 200):
        roles = dict.fromkeys(["train", "val", "test", "predict"], folder / "clips")
        data = SequenceDataModule(**roles, max_batch_steps=budget, num_workers=0)
        check_every_stage(partial(trainer_on, world_size), data, [len(CLIP_LENGTHS)])


def check_limits(world_size, folder):
    size = 3 * world_size + 1  # four steps
    for limit, counted in [(2, 2 * world_size), (4, size), (9, size), (0.5, 2 * world_size), (0.75, 3 * world_size)]:
        limits = {"limit_val_batches": limit, "limit_test_batches": limit}
        trainer = trainer_on(world_size, max_steps=1, val_check_interval=1, callbacks=[TestEvery(1)], **limits)
        trainer.fit(Ordinary(), images(folder, [size], 1))
        check_scores(trainer.callback_metrics, {"": range(counted)})
        check_scores(trainer.callback_metrics, {"": range(counted)}, periodic=True)


def check_loaders_without_their_module(world_size, folder):
    """The first is made before the ranks have joined, if this check is the first to run."""
    for batch_size in (1, 2):
        loader = images(folder, [7], batch_size).val_dataloader()
        [found] = trainer_on(world_size).validate(model := Ordinary(), loader, verbose=False)
        check_scores(found, {"": range(7)})
        check_steps(model, [7])
        assert joined([batch.tolist() for batch in trainer_on(world_size).predict(model, loader)]) == list(range(7))
        assert joined([batch["index"].tolist() for batch in loader]) == list(range(7))  # a plain loop has no repeats


def check_values_of_steps(world_size, folder):
    for batch_size in (1, 4):
        trainer = trainer_on(world_size, logger=(logger := MemoryLogger()))
        trainer.validate(model := Ordinary(), images(folder, [7], batch_size), verbose=False)
        steps = [joined([] if repeated else [batch]) for batch, repeated in model.steps]
        if trainer.is_global_zero:
            logged = [row["stepped_step"] for _, row in logger.rows if "stepped_step" in row]
            assert logged == pytest.approx([score(np.array(step)).mean() for step in steps])


class Counting(Callback):
    def __init__(self):
        self.samples = SumMetric()

    def on_validation_batch_start(self, trainer, model, batch, batch_idx):
        self.samples.update(len(batch["index"]))
        model.log("undefined in repeats", torch.nan if is_repeat(trainer) else 1.0, sync_dist=True)


def check_a_callbacks_scores(world_size, folder):
    trainer = trainer_on(world_size, callbacks=[counting := Counting()])
    [found] = trainer.validate(Ordinary(), images(folder, [7], 1), verbose=False)
    assert (counting.samples.compute(), found["undefined in repeats"]) == (7, 1)


class WithoutEpochEnd(Ordinary):
    """As a rank may get none of a plain loader's batches."""

    def on_test_epoch_end(self):
        pass


def check_plain_loaders_in_a_periodic_test(world_size, folder):
    data = images(folder, [7], 1)
    for batch_size in (1, 3, 7):
        periodic = TestEvery(1, dataloaders=DataLoader(data.dataset("test"), batch_size))
        trainer = trainer_on(world_size, max_steps=1, limit_val_batches=0, callbacks=[periodic])
        trainer.fit(WithoutEpochEnd(), data)
        expected = true_scores(range(7), "stepped")
        assert {key: float(trainer.callback_metrics[f"{key}/test"]) for key in expected} == pytest.approx(expected)


class Gathering(Ordinary):
    def __init__(self, gather):
        super().__init__()
        self.gather = gather

    def validation_step(self, batch, batch_idx):
        self.gather(self, batch["index"])

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.all_gather(torch.zeros(self.global_rank + 1))


def gather_to_list(model, tensor):
    distributed.all_gather([torch.empty_like(tensor) for _ in range(model.trainer.world_size)], tensor)


def gather_to_tensor(model, tensor):
    distributed.all_gather_into_tensor(tensor.repeat(model.trainer.world_size), tensor)


def check_unequal_shapes(world_size, folder):
    data = images(folder, [world_size + 1], 4)
    for gather in (Gathering.all_gather, gather_to_list, gather_to_tensor, lambda _, x: distributed.all_reduce(x)):
        with pytest.raises(ConfigError, match=r"needs one shape on all ranks, but they have \(2,\), \(1,\)"):
            trainer_on(world_size).validate(Gathering(gather), data)
    with pytest.raises(ConfigError, match=r"they have \(2,\), \(1,\)"):
        trainer_on(world_size, max_steps=1, callbacks=[TestEvery(1)]).fit(Gathering(Gathering.all_gather), data)
    with pytest.raises(ConfigError, match=r"they have \(1,\), \(2,\)"):  # at the epoch's end
        trainer_on(world_size).validate(Gathering(lambda *_: None), data)
    assert distributed.all_gather is distributed.distributed_c10d.all_gather


class GatheringWriter(BasePredictionWriter):
    def write_on_batch_end(self, trainer, model, prediction, *_):
        of_all_ranks(prediction)


class TakesIterator(LightningModule):
    def validation_step(self, dataloader_iter):
        self.log("mean", score(next(dataloader_iter)[0]["index"]).mean(), batch_size=1, sync_dist=True)


def check_repeats_that_would_count(world_size, folder):
    data = images(folder, [7], 1)
    with pytest.raises(ConfigError, match="GatheringWriter waits for the other ranks"):
        trainer_on(world_size, callbacks=[GatheringWriter()]).predict(Ordinary(), data)
    trainer_on(world_size, callbacks=[GatheringWriter()]).predict(Ordinary(), images(folder, [7], 2))
    together = CombinedLoader([data.val_dataloader(), data.test_dataloader()], "max_size")
    for model, loaders in [(Ordinary(), together), (TakesIterator(), data)]:
        with pytest.raises(ConfigError, match="must repeat a sample of 'val'"):
            trainer_on(world_size).validate(model, loaders)
    [found] = trainer_on(world_size).validate(TakesIterator(), images(folder, [6], 1), verbose=False)
    assert found["mean"] == pytest.approx(score(np.arange(6)).mean())


class Reducing(LightningModule):
    def validation_step(self, batch, batch_idx):
        total = score(batch["index"]).sum()
        self.log("plain", total / len(batch["index"]), sync_dist=True)
        distributed.all_reduce(total)


def check_a_compiled_model(world_size, folder):
    model = torch.compile(Reducing(), backend="eager")
    [found] = trainer_on(world_size).validate(model, images(folder, [7], 1), verbose=False)
    assert found["plain"] == pytest.approx(true_scores(range(7))["plain"])


class Sharded(Ordinary):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.layer, FSDPModule):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


def check_a_sharded_model(world_size, folder):
    def make_trainer(**options):
        return trainer_on(world_size, strategy=ModelParallelStrategy(world_size, 1), **options)

    for batch_size in (1, 2):
        check_every_stage(make_trainer, images(folder, [7], batch_size), [7], Sharded)


def run_checks(world_size, checks, folder, _):
    for check, *arguments in checks:
        try:
            check(world_size, folder, *arguments)
        except BaseException as error:
            error.add_note(f"In {check.__name__} with {arguments}.")
            raise


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    for size in SIZES:
        write_datums(folder / str(size), random_images(size, (1, 2, 2)))
    (folder / "clips").mkdir()
    for number, length in enumerate(CLIP_LENGTHS):
        soundfile.write(folder / f"clips/{number:02}.wav", np.zeros(length), 8000)
    return folder


@pytest.fixture
def run(folder, tmp_path):
    """Runs checks, each a function and its own arguments, in one set of processes."""
    return lambda world_size, checks: on_ranks(world_size, partial(run_checks, world_size, checks, folder), tmp_path)


def test_a_few_cases_on_two_ranks(run):
    sizes = [(check_size, 3, 1), (check_size, 9, 4)]
    run(2, [(check_loaders_without_their_module,), *sizes, (check_unequal_shapes,)])


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_every_size(run, world_size, monkeypatch):
    monkeypatch.setattr("feedline.testing.ranks._MOST_SECONDS", 900)  # on a busy machine with fewer cores than ranks
    sizes = [size for size in SIZES if size >= world_size]
    run(world_size, [(check_size, size, batch_size, Brief) for size in sizes for batch_size in (1, 2, 4)])


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_other_ways_to_evaluate(run, world_size):
    checks = [
        check_loaders_without_their_module,
        check_several_sets,
        check_budgets,
        check_limits,
        check_values_of_steps,
        check_a_callbacks_scores,
        check_plain_loaders_in_a_periodic_test,
        check_unequal_shapes,
        check_repeats_that_would_count,
        check_a_compiled_model,
    ]
    run(world_size, [*((check,) for check in checks), (check_size, 7, 1), (check_size, 7, 2)])


@pytest.mark.slow
def test_means_at_the_end_of_several_sets(run):
    run(2, [(check_a_mean_of_one_set_among_several,), (check_several_sets,)])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard a model on a CPU")
def test_a_sharded_model(run):
    run(2, [(check_a_sharded_model,)])
