import multiprocessing
import os
import random
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import albumentations
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from feedline import ConfigError
from feedline.callbacks import RandomState, TestEvery, ValidateEvery, VisualizeEvery
from feedline.datamodules import DatasetDataModule
from feedline.testing.probe import quiet_trainer
from feedline.util import generators
from support.lmdbs import image_file, random_images


class Dice:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


class Fragile(Dice):
    def __getitem__(self, index):
        return 1 // (index - 7)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    for number, image in enumerate(random_images(14, (3, 12, 12))):
        (folder / str(number % 3)).mkdir(exist_ok=True)
        (folder / str(number % 3) / f"{number}.png").write_bytes(image_file(image))
    steps = [transforms.RandomResizedCrop(8), transforms.ColorJitter(0.4), transforms.ToTensor()]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def contents(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def two_passes(dataset, **options):
    loader = DatasetDataModule(train=dataset, batch_size=4, **options).train_dataloader()
    return [contents(loader), contents(loader)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": False},
        {"multiprocessing_context": "forkserver"},
        pytest.param({"multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_torchvision_transforms_repeat_for_any_workers_and_differ_each_pass(photographs, options):
    expected = two_passes(photographs, num_workers=0, shuffle=False)
    assert two_passes(photographs, num_workers=2, shuffle=False, **options) == expected
    for (first, labels), (second, same_labels) in zip(*expected, strict=True):
        assert labels == same_labels and all(a != b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_every_generator_is_seeded_per_sample_and_put_back(workers):
    before = generators.capture()
    passes = two_passes(Dice(), num_workers=workers)
    after = generators.capture()
    assert before["python"] == after["python"] and torch.equal(before["cpu"], after["cpu"])
    assert torch.equal(before["numpy"][1], after["numpy"][1]) and before["numpy"][2:] == after["numpy"][2:]
    rolls = [roll for one_pass in passes for _, batch in one_pass for roll in batch]
    assert len(np.unique(rolls)) == 60
    (whole,) = DatasetDataModule(train=Dice(), batch_size=10, num_workers=0).train_dataloader()
    assert whole[1].tolist() == rolls[:10]


def test_evaluation_always_gives_the_same_samples():
    data = DatasetDataModule(val=Dice(), batch_size=10, num_workers=1)
    stock = DataLoader(data.dataset("val"), 10, collate_fn=data.collate_fn)
    assert contents(data.val_dataloader()) == contents(stock) == contents([data.batch("val", range(10))])


def test_cut_and_overlapping_loops_and_teardown():
    expected = two_passes(Dice(), num_workers=0)
    data = DatasetDataModule(train=Dice(), batch_size=4, num_workers=2)
    loader = data.train_dataloader()
    assert contents(islice(loader, 1)) == expected[0][:1]
    outer = iter(loader)
    assert contents([next(outer), *islice(loader, 1), *outer]) == [expected[0][0], *expected[0]]
    assert contents(loader) == expected[1] and len(multiprocessing.active_children()) == 2
    data.teardown()
    assert not multiprocessing.active_children()


def test_errors_reach_the_loop_or_are_skipped():
    with pytest.raises(ZeroDivisionError):
        two_passes(Fragile(), num_workers=2)
    data = DatasetDataModule(val=Fragile(), on_error="skip", collate_fn=len)
    with pytest.warns(UserWarning, match="Sample 7 of Fragile raised ZeroDivisionError"):
        assert list(data.val_dataloader()) == [9]


def test_sources_that_are_not_map_style_are_refused():
    for source in (DataLoader(Dice()), "a/path", iter([1])):
        with pytest.raises(ConfigError, match="map-style"):
            DatasetDataModule(train=source).setup()


def test_containers_of_whole_sets_are_refused():
    for source in ([TensorDataset(torch.ones(3))] * 2, (torch.ones(3), torch.ones(3))):
        with pytest.raises(ConfigError, match="TensorDataset"):
            DatasetDataModule(val=source).setup()


class Pairs(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(192, 3))

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_run_with_cadences_resumes_with_another_worker_count(photographs, tmp_path):
    def run(workers, seed, callbacks, checkpoint=None):
        seed_everything(seed)
        model = Pairs()
        extra = TensorDataset(torch.zeros(2, 3, 8, 8), torch.tensor([0, 1]))
        held_out = {"val_fraction": 0.2, "eval_dataset": photographs}
        data = DatasetDataModule(train=photographs, **held_out, test=extra, batch_size=4, num_workers=workers)
        callbacks = [ValidateEvery(2), TestEvery(3), VisualizeEvery(8), RandomState(), *callbacks]
        quiet_trainer(max_steps=8, callbacks=callbacks).fit(model, data, ckpt_path=checkpoint)
        return model.net[2].weight

    unbroken = run(2, 0, [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)])
    assert not multiprocessing.active_children()
    assert torch.equal(run(0, 1, [], tmp_path / "step=4.ckpt"), unbroken)
    assert Path("media/batch/train/image/step_00000008.txt").read_text().startswith("0, 0, ")
    assert '"batch.0","float32","[8, 3, 8, 8]"' in Path("media/batch/train/fields/step_00000008.csv").read_text()


class Rows:
    """Row n holds `start` + n, under the noise that `noise()` gives."""

    def __init__(self, start=0.0, noise=float, labelled=True):
        self.start, self.noise, self.labelled = start, noise, labelled

    def __len__(self):
        return 20

    def __getitem__(self, index):
        row = torch.full((3,), self.start + index + self.noise())
        return {"row": row, "label": int(self.start + index)} if self.labelled else {"row": row}


def seldom():
    return float(random.random() < 0.05)


@pytest.mark.parametrize("noise", [random.random, seldom, np.random.default_rng().random])
@pytest.mark.parametrize("share", [{"val_fraction": 0.2}, {"test_fraction": 0.2}, {"fold": (0, 5)}], ids=str)
def test_random_samples_are_not_held_out_unasked(noise, share):
    with pytest.raises(ConfigError, match=r"dataset\[i\]\['row'\] differs .* Give eval_dataset"):
        DatasetDataModule(train=Rows(noise=noise), **share, num_workers=0).setup()


def test_held_out_samples_come_from_eval_dataset():
    data = DatasetDataModule(train=Rows(noise=random.random), eval_dataset=Rows(), val_fraction=0.25, num_workers=1)
    (trained,), (validated,) = data.train_dataloader(), data.val_dataloader()
    assert validated["row"][:, 0].tolist() == validated["label"].tolist()
    assert (trained["row"][:, 0] > trained["label"]).all()
    assert sorted([*trained["label"].tolist(), *validated["label"].tolist()]) == list(range(20))
    data.teardown()
    with pytest.raises(ConfigError, match="eval_dataset has 3 samples, and train 20"):
        DatasetDataModule(train=Rows(), eval_dataset=[1, 2, 3], val_fraction=0.25, num_workers=0).setup()


class OpensLate(Rows):
    opened = False

    def __getitem__(self, index):
        self.opened = True
        return index


def test_looking_at_samples_opens_no_file_before_the_workers_start():
    DatasetDataModule(train=(rows := OpensLate()), val_fraction=0.2, num_workers=1).setup()
    assert not rows.opened and not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("before", "now", "is_other"),
    [
        (Rows(), Rows(start=1), True),
        (Rows(labelled=False), Rows(start=0.5, labelled=False), True),
        (Rows(noise=random.random), Rows(1, random.random), True),
        (Rows(noise=random.random, labelled=False), Rows(1, random.random, labelled=False), True),
        (Subset(Rows(), range(10)), Subset(Rows(), range(9, -1, -1)), True),
        (Rows(start=1), Rows(start=1 + 1e-6), False),
        (Rows(noise=np.random.default_rng().random), Rows(noise=np.random.default_rng().random), False),
        (["old/a.png", "old/b.png"], ["new/a.png", "new/b.png"], False),
    ],
)
def test_a_resume_tells_other_data_of_the_same_length(before, now, is_other, tmp_path):
    first, second = (DatasetDataModule(train=each, batch_size=1, num_workers=0) for each in (before, now))
    next(iter(first.train_dataloader()))
    torch.save(first.state_dict(), tmp_path / "state")
    state = torch.load(tmp_path / "state", weights_only=True)
    if is_other:
        with pytest.raises(ConfigError, match=r"other data than the checkpoint .* dataset\[0\]"):
            second.load_state_dict(state)
    else:
        second.load_state_dict(state)
        assert len(list(second.train_dataloader())) == len(now) - 1


def test_another_augmentation_resumes_with_a_warning():
    first, second = (DatasetDataModule(train=Rows(noise=each), num_workers=0) for each in (random.random, float))
    next(iter(first.train_dataloader()))
    with pytest.warns(UserWarning, match="another augmentation of the same data"):
        second.load_state_dict(first.state_dict())


def test_a_trainer_neither_resumes_nor_validates_on_other_data(tmp_path):
    def data(seed):
        images = torch.rand(10, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        samples = TensorDataset(images, torch.zeros(10, dtype=torch.int64))
        return DatasetDataModule(train=samples, val_fraction=0.2, batch_size=4, num_workers=0)

    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Pairs(), data(0))
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    for run in (quiet_trainer(max_steps=2).fit, quiet_trainer().validate):
        with pytest.raises(ConfigError, match="other data"):
            run(Pairs(), datamodule=data(1), ckpt_path=tmp_path / "run.ckpt")
    quiet_trainer(max_steps=2).fit(Pairs(), data(0), ckpt_path=tmp_path / "run.ckpt")


class OwnDice(Dice):
    def __init__(self):
        self.generator = np.random.default_rng()
        self.pipeline = albumentations.Compose([albumentations.GaussNoise(p=1)])

    def __getitem__(self, index):
        noise = self.pipeline(image=np.full((2, 2, 3), 0.5, np.float32))["image"]
        return index, torch.tensor([self.generator.random(), noise.sum()])


@pytest.mark.filterwarnings("error::UserWarning")
def test_generators_that_a_dataset_keeps_give_each_sample_its_own_numbers_on_any_workers():
    passes = two_passes(OwnDice(), num_workers=0)
    assert two_passes(OwnDice(), num_workers=2) == passes
    assert len(np.unique([rolls for one_pass in passes for _, batch in one_pass for rolls in batch])) == 40


class InBatches(Dice):
    """A sample tells how many were read with it."""

    def __init__(self, noise=float):
        self.noise = noise

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        return [(index + self.noise(), len(indices)) for index in indices]


class Doubled(InBatches):
    def __getitem__(self, index):
        return 2 * index, 1


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_reads_a_batch_at_once_unless_that_would_change_its_samples(workers):
    def read(dataset, batch_size=5):
        loader = DatasetDataModule(val=dataset, batch_size=batch_size, num_workers=workers).val_dataloader()
        return [torch.cat(column).tolist() for column in zip(*loader, strict=True)]

    assert read(InBatches()) == read(Subset(InBatches(), range(10))) == [list(range(10)), [5] * 10]
    assert read(Doubled())[0] == list(range(0, 20, 2))
    for noise in (random.random, np.random.default_rng().random):
        assert read(InBatches(noise)) == read(InBatches(noise), batch_size=3) != read(InBatches())


class KnowsItsWorker(Dice):
    def __init__(self):
        self.samples = [(f"{number}.jpg", [number]) for number in range(6000)]
        self.steps = [[SimpleNamespace(epoch=0)]]

    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        return torch.tensor([info.id, info.num_workers, self.steps[0][0].epoch, os.getpid()])


def test_workers_tell_their_number_and_last_until_the_dataset_changes():
    options = {"num_workers": 2, "persistent_workers": True}
    loader = DatasetDataModule(val=(dataset := KnowsItsWorker()), batch_size=5, **options).val_dataloader()
    first, second = ([batch[0].tolist() for batch in loader] for _ in range(2))
    assert first == second and [row[:3] for row in first] == [[0, 2, 0], [1, 2, 0]]
    dataset.steps[0][0].epoch = 1
    assert [batch[0, 2] for batch in loader] == [1, 1]
