import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from feedline import ConfigError
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import quiet_trainer
from support.lmdbs import random_images, write_datums
from support.ranks import on_two_ranks
from support.training import Recorder


def module(folder, **options):
    defaults = {"train": folder / "21", "val": folder / "11", "batch_size": 2, "pad": 2, "mirror": True}
    return LMDBDataModule(**defaults | options)


def scenarios(folder):
    def trainer(**options):
        return quiet_trainer(devices=2, strategy="ddp", num_sanity_val_steps=0, **options)

    unbroken, results = Recorder(), {}
    saver = ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, every_n_train_steps=1)
    trainer(max_epochs=2, callbacks=[saver]).fit(unbroken, module(folder))
    results["unbroken"] = (unbroken.seen, unbroken.weight)
    for step in (1, 3, 6):
        resumed = Recorder()
        trainer(max_epochs=2).fit(resumed, module(folder, num_workers=0), ckpt_path=folder / f"{step}.ckpt")
        results[step] = (resumed.seen, resumed.weight)
    for name, options in {"validated": {}, "overfit": {"overfit": [4]}}.items():
        model = Recorder()
        results[name] = (trainer().validate(model, module(folder, **options), verbose=False), model.evaluated)
    results["plain"] = [batch["index"].tolist() for batch in module(folder).train_dataloader()]
    try:
        trainer().validate(Recorder(), module(folder, val=folder / "1"))
    except ConfigError as error:
        results["too small"] = str(error)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for count in (21, 11, 1):
        write_datums(folder / str(count), random_images(count))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return on_two_ranks(scenarios, folder)


def test_training_shards_are_disjoint_and_reshuffled(ranks):
    first, second = ([indices for indices, _ in rank["unbroken"][0]] for rank in ranks)
    assert len(first) == len(second) == 12
    for start in (0, 6):
        assert second[start + 5] == first[start][:1]  # the last step has one sample for two ranks
        steps = first[start : start + 6] + second[start : start + 5]
        assert sorted(index for step in steps for index in step) == list(range(21))
    assert first[:6] != first[6:]
    assert [rank["plain"] for rank in ranks] == [first[:6], second[:6]]


def test_one_rank_continues_the_samples_and_crops_of_two(ranks, folder):
    single = Recorder()
    quiet_trainer(max_steps=5).fit(single, module(folder, batch_size=4), ckpt_path=folder / "3.ckpt")
    for rank, results in enumerate(ranks):
        assert results["unbroken"][0][3:5] == [(indices[rank::2], sums[rank::2]) for indices, sums in single.seen]


@pytest.mark.parametrize("step", [1, 3, 6])
def test_two_ranks_resume_exactly(ranks, step):
    for results in ranks:
        assert results[step][0] == results["unbroken"][0][step:]
        assert torch.equal(results[step][1], results["unbroken"][1])


def test_eleven_validation_samples_count_once_each(ranks):
    assert sorted(ranks[0]["validated"][1] + ranks[1]["validated"][1]) == list(range(11))
    assert [rank["validated"][0] for rank in ranks] == [[{"label": 5.0}]] * 2


def test_every_rank_evaluates_the_overfit_samples(ranks):
    assert [rank["overfit"][1] for rank in ranks] == [[4], [4]]


def test_a_split_smaller_than_the_job_is_refused(ranks):
    assert all("1 sample(s) for 2 ranks" in rank["too small"] for rank in ranks)
