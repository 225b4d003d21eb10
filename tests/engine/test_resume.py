"""These also pin what `feedline.lightning_internals` says about the training loop."""

import pytest
import soundfile
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from feedline import ConfigError
from feedline.datamodules import CombinedDataModule, Feature, LMDBDataModule, SequenceDataModule
from feedline.testing.probe import quiet_trainer
from support.lmdbs import random_images, write_datums
from support.speech import clips
from support.training import Recorder


def checkpoints(folder, **when):
    return ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, **when)


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 18}], ids=str)
@pytest.mark.parametrize("one_cycle", [False, True])
@pytest.mark.parametrize(
    ("validation", "when"),
    [
        (None, {"every_n_train_steps": 1}),
        (None, {"save_on_train_epoch_end": True}),
        (1.0, {"every_n_train_steps": 1}),
        (1.0, {"save_on_train_epoch_end": True}),
        (2, {"every_n_train_steps": 1}),
        (2, {"save_on_train_epoch_end": False}),
    ],
    ids=str,
)
@pytest.mark.sampled(5)
def test_every_checkpoint_resumes_to_the_unbroken_run(module, database, tmp_path, length, one_cycle, validation, when):
    def run(workers, callbacks, checkpoint=None):
        model = Recorder(one_cycle)
        trainer = quiet_trainer(**length, val_check_interval=validation, callbacks=callbacks)
        trainer.fit(model, module(val=validation and database, num_workers=workers), ckpt_path=checkpoint)
        return model

    unbroken = run(2, [checkpoints(tmp_path, **when)])
    files = list(tmp_path.glob("*.ckpt"))
    assert len(unbroken.seen) == 18 and len(files) >= 3
    for file in files:
        resumed = run(0, [], file)
        assert resumed.seen == unbroken.seen[int(file.stem) :], file.name
        assert torch.equal(resumed.weight, unbroken.weight), file.name


@pytest.mark.parametrize("stops", [[1], [3], [6], [7], [2, 4], [6, 12]], ids=str)
@pytest.mark.parametrize(
    ("data_options", "trainer_options"),
    [
        ({}, {}),
        ({"replacement": True, "drop_last": True}, {}),
        ({"steps_per_epoch": 4}, {"accumulate_grad_batches": 2}),
    ],
    ids=["plain", "replacement", "accumulation"],
)
@pytest.mark.sampled(5)
def test_a_stopped_run_resumes_to_the_unbroken_run(module, tmp_path, stops, data_options, trainer_options):
    unbroken = Recorder()
    quiet_trainer(max_steps=15, **trainer_options).fit(unbroken, module(**data_options))
    seen, checkpoint = [], None
    for stop in [*stops, 15]:
        model, trainer = Recorder(), quiet_trainer(max_steps=stop, **trainer_options)
        trainer.fit(model, module(**data_options), ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / f"{stop}.ckpt")
        seen += model.seen
    assert seen == unbroken.seen
    assert torch.equal(model.weight, unbroken.weight)


@pytest.fixture
def stopped(module, tmp_path):
    seed_everything(3)
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(Recorder(), module())
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    return tmp_path / "stopped.ckpt"


def test_an_unset_seed_is_restored(module, stopped):
    seed_everything(4)
    resumed, unbroken = Recorder(), Recorder()
    quiet_trainer(max_steps=8).fit(resumed, module(), ckpt_path=stopped)
    quiet_trainer(max_steps=8).fit(unbroken, module(seed=3))
    assert resumed.seen == unbroken.seen[2:]


@pytest.mark.filterwarnings("ignore:The checkpoint was trained on other batches")
@pytest.mark.parametrize("change", [{"seed": 9}, {"shuffle": False}, {"replacement": True}, {"val_fraction": 0.2}])
def test_resuming_in_another_stream_is_refused_by_name(module, stopped, change):
    with pytest.raises(ConfigError, match=f"{next(iter(change))} was"):
        quiet_trainer(max_steps=8).fit(Recorder(), module(**change), ckpt_path=stopped)


@pytest.mark.parametrize("change", [{"shuffle": False}, {"replacement": True}, {"overfit": [1]}], ids=str)
def test_a_setting_that_a_checkpoint_lacks_counts_as_its_default(module, stopped, change):
    [name], state = change, torch.load(stopped, weights_only=True)["LMDBDataModule"]
    del state["stream"][name]
    (unchanged := module()).load_state_dict(state)
    assert len(list(unchanged.train_dataloader())) == 4
    (changed := module(**change)).load_state_dict(state)
    with pytest.raises(ConfigError, match=f"{name} was .* and is now"):
        list(changed.train_dataloader())


def test_bucketing_cannot_be_switched_on_or_off_in_a_run(tmp_path):
    folder = clips(tmp_path / "clips", 4)
    for bucket in (True, False):
        before, now = (SequenceDataModule(train=folder, batch_size=2, bucket=each) for each in (bucket, not bucket))
        next(iter(before.train_dataloader()))
        now.load_state_dict(before.state_dict())
        with pytest.raises(ConfigError, match="bucketing was"):
            list(now.train_dataloader())


def test_data_may_move_but_not_change(module, stopped, tmp_path):
    model = Recorder()
    moved = write_datums(tmp_path / "moved", random_images(22))
    quiet_trainer(max_steps=3).fit(model, module(train=moved), ckpt_path=stopped)
    assert len(model.seen) == 1
    other = write_datums(tmp_path / "other", random_images(22, seed=1))
    with pytest.raises(ConfigError, match="data was"):
        quiet_trainer(max_steps=3).fit(Recorder(), module(train=other), ckpt_path=stopped)
    scores = quiet_trainer().test(Recorder(), module(train=None, test=other), ckpt_path=stopped, verbose=False)
    assert scores == [{"label": 10.5}]


def test_evaluating_a_checkpoint_on_other_batches_is_refused(module, database, stopped):
    with pytest.raises(ConfigError, match="mean was None and is now 9"):
        quiet_trainer().test(Recorder(), module(test=database, mean=9, split_seed=3), ckpt_path=stopped, verbose=False)


def test_version_1_state_keeps_its_meaning(module, stopped):
    state = torch.load(stopped, weights_only=True)["LMDBDataModule"]
    stream = {
        "seed": 3,
        "shuffle": True,
        "replacement": False,
        "val_fraction": None,
        "test_fraction": None,
        "split_seed": None,
    }
    assert state.pop("settings")["split_seed"] == 0
    assert state.pop("processor")["version"] == 1  # which has a version of its own
    assert state == {
        "version": 1,
        "kind": "ImageDataModule",
        "statistics": None,
        "step_size": 4,
        "splits": {},
        "columns": {},
        "channels": 3,
        "noted_classes": None,
        "position": 8,
        "stream": stream | {"overfit": None, "samples": 22, "data": "211c2d9fef16a264", "rules": []},
    }
    with pytest.raises(ConfigError, match="version 99"):
        module().load_state_dict(state | {"version": 99})


def test_a_checkpoint_notices_changes_behind_equal_arguments(tmp_path):
    first, second = (write_datums(tmp_path / str(seed), random_images(20, seed=seed)) for seed in range(2))

    def loaded(before, now):
        next(iter(before.train_dataloader()))
        now.setup()
        now.load_state_dict(before.state_dict())
        return now

    before, now = (LMDBDataModule(train=path, mean="compute") for path in (first, second))
    assert now.statistics() != before.statistics() == loaded(before, now).statistics()
    held_out = ([LMDBDataModule(train=first, val_fraction=0.2, split_seed=seed)] for seed in range(2))
    with pytest.raises(ConfigError, match="split_seed was 0"):
        loaded(*(CombinedDataModule(modules=modules) for modules in held_out)).dataset("val")
    features = ([Feature(clips(tmp_path / str(on), 3), ".wav", normalize=on)] for on in (True, False))
    with pytest.raises(ConfigError, match="inputs was"):
        loaded(*(SequenceDataModule(train=["0", "1"], inputs=inputs) for inputs in features))


def test_speech_is_recognised_by_its_sound_and_labels(tmp_path):
    def stream(labels):
        return SequenceDataModule(train=tmp_path / "clips", labels=labels).describe_stream()

    clips(tmp_path / "clips", 3, "7_")
    before = stream(r"_(\d)")
    assert before == stream(r"_(\d)") != stream(r"(\d)_")
    soundfile.write(tmp_path / "clips/7_0.wav", [0.0] * 20, 8000)
    assert before != stream(r"_(\d)")
