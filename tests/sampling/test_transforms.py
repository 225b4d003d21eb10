"""What `transform` and `eval_transform` take, and that it repeats."""

import multiprocessing
import random
import warnings
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline import ConfigError
from feedline.callbacks import VisualizeEvery
from feedline.cli import main, trainer
from feedline.datamodules import DatasetDataModule, LMDBDataModule
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from feedline.util import generators
from support.lmdbs import random_images, write_datums
from support.models import Noisy

TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
MIXUP, CUTMIX = v2.MixUp(num_classes=20), v2.CutMix(num_classes=20)


def noisy(batch):
    image = batch["image"]
    return batch | {"image": image + torch.randn_like(image) * torch.distributions.Beta(2.0, 2.0).sample()}


def from_python_and_numpy(batch):
    return batch | {"image": batch["image"] + random.random() + np.random.rand()}


def mixes_inside(batch, generator):
    return batch | dict(zip(("image", "label"), MIXUP(batch["image"], batch["label"]), strict=True))


RECIPES = {
    "MixUp": {"transform": MIXUP},
    "CutMix": {"transform": CUTMIX},
    "RandAugment": {"transform": v2.RandAugment(), "dtype": "uint8"},
    "a recipe": {
        "transform": v2.Compose(
            [v2.TrivialAugmentWide(), TO_FLOAT, v2.RandomErasing(), v2.RandomChoice([MIXUP, CUTMIX])]
        ),
        "dtype": "uint8",
    },
    "the first API": {"transform": v1.ColorJitter(0.5), "dtype": "uint8"},
    "MixUp in a function": {"transform": mixes_inside},
    "torch's generator": {"transform": [noisy, noisy]},
    "dropout, which takes no generator": {
        "transform": lambda batch: batch | {"image": torch.dropout(batch["image"], 0.5, True)}
    },
    "other generators": {"transform": from_python_and_numpy},
}


def epochs(data, count=8):
    return list(chain(*[data.train_dataloader()] * count))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(2)
def test_the_same_batches_on_any_worker_count_and_the_models_generators_untouched(databases, name):
    before = generators.snapshot()
    first, *others = (
        epochs(LMDBDataModule(train=databases[20], batch_size=4, num_workers=n, **RECIPES[name])) for n in (0, 1, 4)
    )
    assert generators.used_since(before) == [] and [plain(each) for each in others] == [plain(first)] * 2
    unchanged = epochs(LMDBDataModule(train=databases[20], batch_size=4, **RECIPES[name] | {"transform": None}))
    assert sum(not torch.equal(a["image"], b["image"]) for a, b in zip(first, unchanged, strict=True)) > 25


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["MixUp", "CutMix", "RandAugment", "other generators"])
def test_a_resume_ends_on_the_unbroken_weights(databases, name):
    def fit(workers, *callbacks, checkpoint=None):
        data = LMDBDataModule(train=databases[20], batch_size=4, num_workers=workers, **RECIPES[name])
        quiet_trainer(max_steps=30, callbacks=list(callbacks)).fit(probe := Probe(), data, ckpt_path=checkpoint)
        return probe.weight.item()

    assert fit(1, every_step("run")) == fit(4, checkpoint="run/7.ckpt") == fit(0, checkpoint="run/23.ckpt")


def test_each_sample_gets_its_own_draw_whatever_the_batch_size(databases):
    def flipped(batch_size):
        data = LMDBDataModule(
            train=databases[20], batch_size=batch_size, transform=v2.RandomHorizontalFlip(), dtype="uint8"
        )
        stored, found = torch.from_numpy(random_images(20, seed=20)), {}
        for batch in data.train_dataloader():
            for index, image in zip(batch["index"].tolist(), batch["image"], strict=True):
                found[index] = not torch.equal(image, stored[index])
                assert type(image) is torch.Tensor and torch.equal(
                    image, stored[index].flip(-1) if found[index] else stored[index]
                )
        return found

    assert flipped(20) == flipped(3) and 4 < sum(flipped(20).values()) < 16


def test_mixup_blends_images_and_labels_alike(databases):
    batch = LMDBDataModule(train=databases[20], transform=MIXUP, channels_last=True).batch(
        "train", range(6), augment=True
    )
    stored = torch.from_numpy(random_images(20, seed=20)).float()
    torch.testing.assert_close(batch["image"], torch.einsum("bn,nchw->bchw", batch["label"], stored))
    assert (batch["label"].count_nonzero(1) == 2).all() and batch["image"].is_contiguous(
        memory_format=torch.channels_last
    )


@pytest.mark.parametrize("as_dict", [False, True])
def test_masks_move_with_their_images_in_worker_processes(as_dict):
    masks = torch.randint(9, (40, 8, 8))
    samples = [{"image": mask[None].byte(), "mask": mask} if as_dict else (mask[None].byte(), mask) for mask in masks]
    options = {"train": samples, "batch_size": 2, "transform": [v2.RandomCrop(5), v2.RandomVerticalFlip()]}
    others = multiprocessing.active_children()
    batches = epochs(DatasetDataModule(**options, num_workers=2), 1)
    assert set(multiprocessing.active_children()) <= set(others)
    assert plain(batches) == plain(epochs(DatasetDataModule(**options, num_workers=0), 1))
    for image, mask in (batch.values() if as_dict else batch for batch in batches):
        assert image.shape == (2, 1, 5, 5) and torch.equal(image[:, 0].long(), mask)


def test_evaluation_equals_torchvision_and_pictures_get_it_too(module):
    recipe = v2.Compose([v2.Pad(2), v2.Resize(8), TO_FLOAT, v2.Normalize([0.4] * 3, [0.2] * 3), v2.Lambda(torch.neg)])
    data = module(dtype="uint8", eval_transform=recipe, transform=TO_FLOAT)
    expected = torch.stack([recipe(tv_tensors.Image(image)) for image in random_images(5, seed=5)])
    (first, _), whole = data.val_dataloader(), data.batch("val", range(5))
    assert torch.equal(first["image"], expected[:4]) and torch.equal(whole["image"], expected)
    assert whole["label"].tolist() == list(range(5))
    quiet_trainer(max_steps=1, callbacks=[VisualizeEvery(1, kind="blank")]).fit(Noisy(), data)  # it takes no bytes


def test_random_evaluation_depends_on_the_sample_alone(module):
    def served(**options):
        return torch.cat(
            [each["image"] for each in module(eval_transform=v2.RandomCrop(4), **options).test_dataloader()]
        )

    assert torch.equal(served(), served(seed=3, eval_batch_size=3)) and not torch.equal(served(), served(split_seed=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transform": v2.RandAugment()},
            "RandAugment in transform .* would ruin these images, which are on -.*dtype='uint8'",
        ),
        ({"transform": v2.RandomApply([v2.ColorJitter(0.2)], 0.01), "mean": 0, "std": 1}, "ColorJitter .* would ruin"),
        (
            {"transform": [TO_FLOAT, v2.Normalize([0.5], [0.2]), v2.RandomSolarize(0.5)], "dtype": "uint8"},
            "RandomSolarize",
        ),
        ({"transform": [TO_FLOAT, v2.Normalize([0.5], [0.2])], "mean": 0, "std": 1}, "Normalize .* would ruin"),
        ({"transform": MIXUP, "dtype": "uint8"}, "blends floats"),
        ({"transform": v2.RandomChoice([MIXUP, v2.RandomVerticalFlip()])}, "holds both MixUp"),
        ({"transform": v2.RandomResize(4, 30)}, "a tensor of one size"),
        ({"transform": v2.RandAugment}, "takes a function, a transform object"),
        ({"transform": lambda batch: batch["image"]}, "must return the batch"),
        ({"transform": [lambda batch: {"index": batch["index"]}, v2.Pad(1)]}, "has the keys 'index'"),
    ],
)
def test_what_would_go_wrong_is_refused(module, options, message):
    with pytest.raises(ConfigError, match=message):
        next(iter(module(**options).train_dataloader()))


def test_colour_transforms_take_floats_on_0_to_1(module):
    assert (
        module(mean=0, std=255, transform=v2.ColorJitter(0.3)).batch("train", range(4), augment=True)["image"].max()
        <= 1
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", range(3))
def test_a_generator_of_the_transforms_own_is_keyed(module, kind):
    class Holder:
        def __init__(self):
            self.parts = [random.Random()]

        def __call__(self, batch, generator):
            return batch | {"image": batch["image"] * self.parts[0].random()}

    own = np.random.default_rng()
    transform = [
        lambda batch: batch | {"image": batch["image"] * own.random()},
        lambda batch, generator: batch | {"image": batch["image"] * own.random()},
        Holder(),
    ][kind]
    first = plain(epochs(module(transform=transform, num_workers=0), 2))
    own.random()
    assert first == plain(epochs(module(transform=transform, num_workers=1), 2)) != plain(epochs(module(), 2))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_that_is_made_with_no_seed_gets_one_warning(module, workers):
    def transform(batch, generator):
        return batch | {"image": batch["image"] * np.random.default_rng().random()}

    with pytest.warns(UserWarning, match="transform makes a gen.* may not repeat") as caught:
        epochs(module(transform=transform, num_workers=workers))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_function_that_seeds_its_own_generator_from_ours_is_called_once_a_batch(module):
    def seeded(batch, generator):
        calls.append(np.random.default_rng(int(torch.randint(99, (), generator=generator))).random())
        return batch

    calls = []
    assert len(epochs(module(transform=seeded, num_workers=0), 1)) == len(calls)


def test_a_generator_that_changes_only_texts_is_warned_of(module):
    with pytest.warns(UserWarning, match="gave two results"):
        epochs(module(transform=lambda batch: batch | {"text": [str(random.Random().random())]}), 1)


class Twice(v2.Compose):
    def forward(self, sample):
        return super().forward(super().forward(sample))


FLIP, HALVE = v2.RandomHorizontalFlip(1), v2.Lambda(lambda image: image / 2)


@pytest.mark.parametrize(
    ("transform", "target", "changed", "moved"),
    [
        (FLIP, "label", lambda image: image.flip(-1), True),
        (torch.nn.Sequential(FLIP), "mask", lambda image: image.flip(-1), True),
        (Twice([FLIP]), "mask", lambda image: image, False),
        (v2.RandomApply([HALVE], 1), "mask", lambda image: image / 2, False),
        (v2.RandomApply([v1.RandomInvert(1)], 1), "mask", lambda image: 1 - image, False),
        (lambda batch, flip=False: FLIP(batch) if flip else batch, "mask", lambda image: image, False),
    ],
)
def test_images_and_their_targets_stay_aligned(transform, target, changed, moved):
    samples = [{"index": n, "image": torch.rand(3, 4, 5), target: torch.rand(4, 5)} for n in range(3)]
    data = DatasetDataModule(train=samples, transform=transform, num_workers=0)
    before, after = data.batch("train", range(3)), data.batch("train", range(3), augment=True)
    assert torch.equal(after["image"], changed(before["image"])) and after["index"].tolist() == [0, 1, 2]
    assert torch.equal(after[target], before[target].flip(-1) if moved else before[target])


def test_a_target_that_cannot_follow_its_image_is_named():
    def batch(key, transform, shape=(4, 5)):
        samples = [{"image": torch.rand(3, 4, 5), key: torch.rand(shape)}]
        return DatasetDataModule(train=samples, transform=transform, num_workers=0).batch("train", [0], augment=True)

    for key, transform in [("depth", FLIP), ("depth", v2.RandomApply([v1.RandomCrop(3)])), ("boxes", v2.Resize(8))]:
        with pytest.raises(ConfigError, match=rf"would leave batch\['{key}'\] behind"):
            batch(key, transform, shape=(2, 4) if key == "boxes" else (4, 5))
    with pytest.raises(ConfigError, match="first API, which moves the image and leaves its mask"):
        batch("mask", v1.RandomHorizontalFlip())
    assert batch("depth", [v2.ColorJitter(0.3), v2.Resize((8, 10))])["depth"].shape == (1, 4, 5)
    with pytest.raises(ConfigError, match="one RandomApply holds both"):
        batch("mask", v2.RandomApply([FLIP, HALVE]))


def test_what_a_checkpoint_cannot_hold_is_asked_for(module):
    (trained := quiet_trainer(max_steps=1)).fit(Probe(), module(transform=noisy, eval_transform=noisy))
    trained.save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="made with transform and eval_transform, which it cannot hold"):
        LMDBDataModule.load_from_checkpoint("a.ckpt")
    with warnings.catch_warnings(action="error"):
        LMDBDataModule.load_from_checkpoint("a.ckpt", transform=noisy, eval_transform=noisy)


def test_a_rare_global_draw_is_keyed_too(module):
    def rarely(batch, generator):
        return from_python_and_numpy(batch) if generator.initial_seed() % 16 == 0 else batch

    first, second, unchanged = (
        plain(epochs(module(transform=transform, num_workers=workers), 20))
        for transform, workers in [(rarely, 0), (rarely, 2), (None, 0)]
    )
    assert first == second != unchanged


def test_a_config_names_transforms_and_choices(tmp_path, capsys):
    def named(path, **arguments):
        return {"class_path": path if "." in path else f"torchvision.transforms.v2.{path}", "init_args": arguments}

    choice = named("RandomChoice", transforms=[named("MixUp", num_classes=3), named("CutMix", num_classes=3)])
    train = str(write_datums(tmp_path / "lmdb", random_images(30), [0, 1, 2] * 10))
    options = {"train": train, "dtype": "uint8", "fold": [1, 5], "stratify": "label", "balance": "label", "subset": 1.0}
    options["transform"] = [
        named("RandAugment", magnitude=5),
        named("RandomRotation", degrees=30),
        named("ToDtype", dtype="torch.float32", scale=True),
        choice,
    ]
    options["eval_transform"] = named("support.transforms.Halves")
    Path("mine.yaml").write_text(yaml.safe_dump({"data": named("feedline.datamodules.LMDBDataModule", **options)}))
    command = [
        "--config=mine.yaml",
        "--model=feedline.testing.probe.Probe",
        "--seed_everything=0",
        "--trainer.max_steps=2",
    ]
    data = trainer.run_command("fit", [*command, "--trainer.logger=false", "--trainer.accelerator=cpu"]).datamodule
    assert (
        next(iter(data.train_dataloader()))["label"].shape == (24, 3) and data.batch("val", [0])["image"].max() <= 127.5
    )
    assert (
        main(
            ["validate", "--config=config.yaml", "--data.subset=1", f"--ckpt_path={next(Path().glob('checkpoints/*'))}"]
        )
        == 0
    )
