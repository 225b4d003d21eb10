import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from feedline import ConfigError
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import quiet_trainer
from support.training import Recorder


def stored(data, split):
    return [int(sample["index"]) for sample in data.dataset(split)]


def stream(data, count):
    loader = data.train_dataloader()
    return [batch["index"].tolist() for _ in range(count) for batch in loader][:count]


def test_val_fraction_partitions_by_split_seed_alone(module):
    data = module(val_fraction=0.25, seed=1)
    assert len(data.dataset("val")) == 6
    assert sorted(stored(data, "train") + stored(data, "val")) == list(range(22))
    assert stored(data, "val") == sorted(stored(data, "val")) == stored(module(val_fraction=0.25, seed=2), "val")
    assert stored(data, "val") != stored(module(val_fraction=0.25, split_seed=1), "val")
    assert {index for step in stream(data, 8) for index in step} == set(stored(data, "train"))


def test_test_fraction_holds_out_a_further_share(module):
    data = module(val_fraction=0.25, test_fraction=0.1)
    assert stored(data, "val") == stored(module(val_fraction=0.25), "val") and len(data.dataset("test")) == 2
    assert sorted(stored(data, "train") + stored(data, "val") + stored(data, "test")) == list(range(22))


def test_named_sets(module, database):
    data = module(val={"b": database, "a": database}, test=database, predict={"only": database})
    assert [data.split_names(role) for role in ("val", "test", "predict")] == [["b", "a"], ["test"], ["only"]]
    assert len(data.dataset("val/a")) == len(data.dataset("predict")) == 22
    scores = quiet_trainer().validate(Recorder(), data, verbose=False)
    assert scores == [{"label/dataloader_idx_0": 10.5}, {"label/dataloader_idx_1": 10.5}]
    assert torch.cat(quiet_trainer().predict(Recorder(), data)).tolist() == list(range(22))
    with pytest.raises(ConfigError, match="val/b.*val/a"):
        data.dataset("val")


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_stock_dataloader_gives_what_batch_gives(module, context):
    data = module(val_fraction=0.2, mean=100, std=50, crop=6)
    expected = data.batch("train", range(18))  # the parent holds the database open from here on
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    (batch,) = DataLoader(data.dataset("train"), 18, collate_fn=data.collate_fn, **workers)
    assert list(batch) == list(expected)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_explicit_indices(module):
    data = module()
    assert data.batch("train", torch.tensor([5, 5, -1]))["label"].tolist() == [5, 5, 21]
    first, again, other = (data.batch("train", [5] * 8, augment=True, pass_number=n)["image"] for n in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and len(first.unique(dim=0)) > 4
    with pytest.raises(IndexError, match="22 is outside"):
        data.batch("train", [22])
    for indices in ([], [0.5], [True]):
        with pytest.raises(ConfigError, match="whole numbers"):
            data.batch("train", indices)


def test_overfit_repeats_the_chosen_samples_and_evaluates_them_once(module, database):
    model = Recorder()
    quiet_trainer(max_epochs=1, num_sanity_val_steps=0).fit(model, module(overfit=[3, 7], val=database))
    assert sorted(index for step in model.indices for index in step) == [3] * 11 + [7] * 11
    assert model.evaluated == [3, 7]


def test_the_stream_continues_across_limited_epochs_and_reloads(module):
    model = Recorder()
    quiet_trainer(max_epochs=4, limit_train_batches=4, reload_dataloaders_every_n_epochs=1).fit(model, module())
    assert model.indices == stream(module(), 16)


def test_overfit_batches_repeats_the_same_batches(module):
    model = Recorder()
    quiet_trainer(max_epochs=3, overfit_batches=2).fit(model, module(val_fraction=0.2))
    assert model.seen == model.seen[:2] * 3 and model.seen[0] != model.seen[1]


def test_a_fresh_fit_starts_over_and_a_longer_one_continues(module):
    data, first, second = module(), Recorder(), Recorder()
    quiet_trainer(max_steps=4).fit(first, data)
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(second, data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(second, data)
    assert second.seen[:4] == first.seen and second.indices == stream(module(), 12)


def test_hooks_that_look_at_training_batches_do_not_move_the_stream(module):
    class Peek(Callback):
        def peek(self, trainer, *_):
            assert len(list(trainer.datamodule.train_dataloader())) == 6
            next(iter(trainer.train_dataloader))

        on_train_start = on_train_batch_end = on_train_epoch_end = peek

    model = Recorder()
    quiet_trainer(max_epochs=2, callbacks=[Peek()]).fit(model, module())
    assert model.indices == stream(module(), 12)


def test_fast_dev_run(module):
    model = Recorder()
    quiet_trainer(fast_dev_run=True).fit(model, module(val_fraction=0.5))
    assert (len(model.seen), len(model.evaluated)) == (1, 4)


def test_hyperparameters_load_weights_only_and_rebuild_the_module(module, database, tmp_path):
    data = module(val={"a": database}, crop=(6, np.int64(7)), mean=np.array([1.0, 2, 3]), transform=lambda b, _: b)
    trainer = quiet_trainer(max_steps=0)
    trainer.fit(Recorder(), data)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    saved = torch.load(tmp_path / "saved.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert saved["val"] == {"a": str(database)} and "transform" not in saved
    loaded = LMDBDataModule.load_from_checkpoint(tmp_path / "saved.ckpt", batch_size=11, transform=None)
    assert len(loaded.train_dataloader()) == 2
    assert torch.equal(loaded.batch("val/a", [1])["image"], data.batch("val/a", [1])["image"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"num_workers": -1}, "num_workers must be at least 0"),
        ({"val_fraction": 10}, "below 1"),
        ({"val_fraction": 0.001}, "leaves {'val': 0"),
        ({"val_fraction": 0.1, "val": "other"}, "both set"),
        ({"train": {"a": "b"}}, "train takes one source"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"overfit": [22]}, "overfit must name training samples"),
        ({"as_tuple": "image"}, "a list of keys"),
        ({"train": None}, "no 'train' data"),
    ],
)
def test_bad_arguments(module, options, message):
    with pytest.raises(ConfigError, match=message):
        module(**options).train_dataloader()


def test_testing_without_a_test_set_says_so(module):
    with pytest.raises(ConfigError, match="no 'test' data"):
        quiet_trainer().test(Recorder(), module())
