import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from feedline import ConfigError
from feedline.callbacks import ReplayBuffer, SummarizeEvery, TestEvery, ValidateEvery
from feedline.datamodules import DatasetDataModule
from feedline.testing.probe import quiet_trainer
from support.chains import Grower, SetDataModule
from support.models import MemoryLogger
from support.ranks import on_two_ranks
from support.training import builder_threads

SIZES = [1, 2, 0, 4, 3, 12, 1, 5, 2, 2, 3, 1, 4]


def run(callbacks=(), checkpoint=None, workers=1, buffer=None, **options):
    limits = {"capacity": 7, "mean_size": 4, "max_size": 9, "max_phase": 4, "settle_steps": 1}
    model, data = Grower(), SetDataModule(train=SIZES, val=[1] * 3, test=[1] * 2, batch_size=3, num_workers=workers)
    callbacks = [*callbacks, ReplayBuffer(**limits | (buffer or {})), ValidateEvery(4)]
    quiet_trainer(**{"max_steps": 14, "callbacks": callbacks} | options).fit(model, data, ckpt_path=checkpoint)
    return model


def saver(folder, **when):
    return ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, **when)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": True}], ids=str)
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.sampled(2)
def test_every_checkpoint_resumes_to_the_unbroken_run(tmp_path, when, accumulate):
    unbroken = run([saver(tmp_path, **when)], accumulate_grad_batches=accumulate)
    files = [file for file in tmp_path.iterdir() if file.stem != "14"]
    assert len(files) >= 2 and max(phase for _, phases, _ in unbroken.seen for phase in phases) >= 3
    for file in files:
        resumed = run(checkpoint=file, workers=0, accumulate_grad_batches=accumulate)
        assert resumed.seen == unbroken.seen[-len(resumed.seen) :] and torch.equal(resumed.weight, unbroken.weight)
    assert not builder_threads()


def test_without_contents_a_resume_starts_from_fresh_samples(tmp_path):
    run([saver(tmp_path)], buffer={"save_contents": False})
    (state,) = torch.load(tmp_path / "8.ckpt", weights_only=True)["feedline_replay_buffer"]["ranks"]
    assert state["fields"] == {} and state["steps"] == 8
    assert set(run(checkpoint=tmp_path / "8.ckpt").seen[0][1]) == {0}


def test_version_1_state_keeps_its_meaning():
    pool = ReplayBuffer(2, settle_steps=2).pool
    fields = {"state": {"values": torch.arange(6), "shapes": [[1, 2], [2, 2]]}, "name": ["a", "b"]}
    state = {"steps": 3, "dropped": 1, "kinds": {"state": "Ragged", "name": "list"}, "waiting": 1}
    pool.load_state_dict(state | {"phases": [2, 0], "completed_at": [1, None], "fields": fields})
    assert pool.draw(2, 0)["state"][0].tolist() == [[0, 1]]
    pool.push({"replay": {}})
    pool.rules = type(pool.rules)(capacity=1, key="state")
    pool.top_up(iter([]), 1)
    assert pool.draw(2, 0)["name"] == ["b"]


def test_a_full_buffer_does_not_put_off_refusing_another_stream(tmp_path):
    run([saver(tmp_path)], buffer={"max_phase": 99, "settle_steps": None, "max_size": None})
    trainer = quiet_trainer(max_steps=9, callbacks=[ReplayBuffer(7)])
    with pytest.raises(ConfigError, match="seed was"):
        trainer.fit(Grower(), SetDataModule(train=SIZES, batch_size=3, seed=5), ckpt_path=tmp_path / "8.ckpt")


def test_a_buffer_that_cannot_retire_warns():
    with pytest.warns(UserWarning, match="Nothing can retire"):
        run(buffer={"max_phase": None, "settle_steps": None}, max_steps=1)


def test_a_push_is_visible_to_the_next_draw():
    model = run(buffer={"capacity": 3, "mean_size": None, "max_size": None, "settle_steps": None}, max_steps=7)
    assert [set(phases) for _, phases, _ in model.seen] == [{0}, {1}, {2}, {3}, {4}, {0}, {1}]


def test_hooks_that_look_at_batches_change_nothing():
    class Peek(Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    assert run([Peek()]).seen == run().seen


def test_evaluation_has_a_phase_of_zero_and_the_summary_has_the_buffer():
    logger = MemoryLogger()
    buffer = {"capacity": 11, "mean_size": None}
    model = run([TestEvery(2), SummarizeEvery(1)], buffer=buffer, max_steps=4, logger=logger, enable_model_summary=True)
    assert model.evaluated == [0] * (3 + 2 + 2 + 3)
    first = logger.rows[0][1]
    assert (first["summary/replay_entries"], first["summary/replay_size"]) == (11, sum(SIZES) - 12 + 3)
    assert first["summary/replay_mean_phase"] == 3 / 11 and first["summary/replay_dropped"] <= 2
    assert first["summary/passes"] in (12 / 13, 1)


def test_dense_states_from_any_dataset_as_tuples_in_mixed_precision():
    class Doubler(Grower):
        def training_step(self, batch, batch_idx):
            state, phase = batch
            assert state.dtype == torch.float32 and torch.equal(state[:, 0], 2.0**phase)
            self.seen.append(int(phase.max()))
            return {"loss": self.weight**2, "replay": {"chain": (state * 2).bfloat16()}}

    data = DatasetDataModule(
        train=[{"chain": torch.ones(2)}] * 9, batch_size=2, num_workers=1, as_tuple=["chain", "phase"]
    )
    buffer = ReplayBuffer(4, "chain", max_phase=3, on_host=True)
    quiet_trainer(max_steps=20, callbacks=[buffer], precision="bf16-mixed").fit(model := Doubler(), data)
    assert max(model.seen) == 3 and data.feeder is None


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        ({"capacity": 2}, "capacity=2 is below batch_size=3"),
        ({"key": "cells"}, "key='cells' must name"),
        ({"mean_size": 0}, "above 0"),
    ],
)
def test_bad_settings(buffer, message):
    with pytest.raises(ConfigError, match=message):
        run(buffer=buffer)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SetDataModule(train=[0, 50]), "dropped 1,000 fresh samples in a row"),
        (DatasetDataModule(train=[torch.ones(1)], num_workers=0), "batches that are dicts"),
        (DataLoader([1]), "needs a Feedline DataModule"),
    ],
)
def test_unusable_streams_are_errors(data, message):
    with pytest.raises(ConfigError, match=message):
        quiet_trainer(max_steps=1, callbacks=[ReplayBuffer(max_size=9)]).fit(Grower(), data)


def scenarios(folder):
    results = {}
    for accumulate in (1, 2):
        options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": accumulate}
        saved = folder / str(accumulate)
        models = [run([saver(saved, every_n_train_steps=1), SummarizeEvery(5)], **options)]
        models += [run(checkpoint=saved / f"{step}.ckpt", **options) for step in (1, 5, 9)]
        results[accumulate] = [(model.seen, model.weight.item()) for model in models]
    return results


@pytest.mark.slow
def test_two_ranks_take_equal_steps_and_resume_exactly(tmp_path):
    ranks = on_two_ranks(scenarios, tmp_path)
    for accumulate in (1, 2):
        first, second = (rank[accumulate][0][0] for rank in ranks)
        assert len(first) == len(second) and first != second
        for (seen, weight), *resumed in (rank[accumulate] for rank in ranks):
            assert all(later and (later, final) == (seen[-len(later) :], weight) for later, final in resumed)
    with pytest.warns(UserWarning, match="replay buffer of 2 rank"):
        assert set(run(checkpoint=tmp_path / "1/9.ckpt").seen[0][1]) == {0}
