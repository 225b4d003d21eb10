"""What `augment` and `eval_augment` take, what they may return, and that they repeat."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageOps
from torchvision.transforms import v2

from feedline import ConfigError, Draws, WholeSample
from feedline.cli import trainer
from feedline.datamodules import ImageDataModule, LMDBDataModule
from feedline.samples.pictures import Pictures
from feedline.samples.stage import Stage
from feedline.samples.targets import Targets
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from feedline.util import generators
from support.augmenting import albumentations, epochs
from support.lmdbs import random_images, write_datums
from support.pictures import class_files, write_files


@pytest.fixture
def make(tmp_path):
    defaults = {"train": write_files(tmp_path / "set", class_files()), "crop": 16, "batch_size": 4, "dtype": "uint8"}
    return lambda **options: ImageDataModule(**defaults | {"num_workers": 0} | options)


class Turns:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, image):
        return image.rotate(self.generator.uniform(0, 90))


def pipeline():
    A = albumentations()
    return A.Compose([A.HorizontalFlip(), A.OneOf([A.GaussNoise(), A.RandomBrightnessContrast()], p=1)])


def in_a_function():
    inner = pipeline()
    return lambda image: inner(image=np.array(image))["image"]


def from_all_generators(image):
    return image.rotate(90 * (random.random() + np.random.rand() + torch.rand(()).item()))


@pytest.mark.filterwarnings("error::UserWarning:feedline")
@pytest.mark.parametrize("augment", [pipeline, Turns, in_a_function, lambda: [Turns(), pipeline(), v2.RandAugment()]])
@pytest.mark.sampled(4)
def test_generators_of_its_own_repeat_on_any_worker_count_and_resume(make, augment):
    before = generators.snapshot()
    first, second = (epochs(make(augment=augment(), views=2, crop=None, resize=16, num_workers=n), 2) for n in (0, 2))
    assert plain(first) == plain(second) and generators.used_since(before) == []
    pictures = torch.cat([batch["image"] for batch in first]).flatten(0, 1).flatten(1)
    assert len(pictures.unique(dim=0)) > 0.9 * len(pictures)
    quiet_trainer(max_steps=6, callbacks=[every_step("run")]).fit(unbroken := Probe(), make(augment=augment()))
    quiet_trainer(max_steps=6).fit(resumed := Probe(), make(augment=augment()), ckpt_path="run/3.ckpt")
    assert resumed.trained == unbroken.trained[3:]


def test_the_members_of_a_pipeline_draw_apart(make):
    flips = albumentations().Compose([albumentations().HorizontalFlip(), albumentations().VerticalFlip()])
    images = make(augment=flips, crop=None, resize=16).batch("train", [0] * 60, augment=True)["image"]
    assert len(images.unique(dim=0)) == 4


@pytest.mark.parametrize("augment", [from_all_generators, v2.RandAugment()])
def test_a_function_gets_the_numbers_of_its_samples_seed(make, augment):
    crops, found = (make(augment=each, seed=3).batch("train", range(6), augment=True) for each in (None, augment))
    for crop, image, seed in zip(
        crops["image"], found["image"], Draws(3, 0, np.arange(6)).child("augment").seeds(), strict=True
    ):
        with generators.borrowed(seed=int(seed)):
            assert torch.equal(image, v2.functional.pil_to_tensor(augment(v2.functional.to_pil_image(crop))))


@pytest.mark.parametrize(
    ("augment", "is_safe"), [(v2.RandAugment(), True), (from_all_generators, False), (Turns(), False)]
)
def test_threads_and_copies_build_the_same_batches(make, augment, is_safe):
    dataset = make(augment=augment).dataset("train").dataset
    assert dataset.thread_safe == is_safe and dataset.user_code() == [augment]

    def build(epoch, dataset=dataset):
        return plain(dataset.build(np.arange(8), Draws(0, epoch, np.arange(8))))

    with ThreadPoolExecutor(3 if is_safe else 1) as threads:
        assert list(threads.map(build, range(6))) == list(map(build, range(6)))
    assert build(0, pickle.loads(pickle.dumps(dataset))) == build(0)


def test_eval_augment_depends_on_the_sample_alone(make):
    def served(**options):
        data = make(**{"eval_augment": from_all_generators, "val_fraction": 0.4} | options)
        return torch.cat([batch["image"] for batch in data.val_dataloader()])

    assert torch.equal(served(), served(seed=5, eval_batch_size=1))
    assert torch.equal(served(eval_augment=ImageOps.invert), 255 - served(eval_augment=None, augment=ImageOps.flip))
    assert plain(epochs(make(eval_augment=ImageOps.invert))) == plain(epochs(make()))


def test_whole_images_equal_torchvisions(make, tmp_path):
    recipe = v2.Compose([v2.Resize(18), v2.CenterCrop(16)])
    batch = make(crop=None, augment=recipe).batch("train", range(15), augment=True)
    for name, image in zip(batch["name"], batch["image"], strict=True):
        assert torch.equal(image, v2.functional.pil_to_tensor(recipe(Image.open(tmp_path / "set" / name))))


def relabelled(sample):
    return sample | {"image": sample["image"].flip(-1), "label": sample["label"] + 10, "red": sample["image"][0].max()}


@pytest.mark.parametrize("views", [1, 2])
def test_a_whole_sample_may_change_and_add_keys(make, views):
    found, usual = (epochs(make(augment=each, views=views))[0] for each in (WholeSample(relabelled), None))
    assert list(found) == [*usual, "red"] and found["name"] == usual["name"]
    assert torch.equal(found["image"], usual["image"].flip(-1)) and torch.equal(found["label"], usual["label"] + 10)
    assert torch.equal(found["red"], usual["image"].select(-3, 0).amax((-1, -2)))


@pytest.mark.parametrize(
    "flip", [lambda: v2.RandomVerticalFlip(1), lambda: albumentations().VerticalFlip(p=1), lambda: torch.fliplr]
)
@pytest.mark.sampled(2)
def test_floats_of_any_number_of_bands_keep_their_values(tmp_path, flip):
    images = random_images(3, (5, 8, 8)) * np.float32(7.3)
    data = LMDBDataModule(train=write_datums(tmp_path / "db", images), augment=flip())
    assert np.array_equal(data.batch("train", range(3), augment=True)["image"], images[:, :, ::-1])


def test_colour_transforms_get_floats_on_0_to_1_or_are_refused():
    sample, halve = {"image": np.full((4, 4, 3), 200.5, np.float32)}, v2.ColorJitter((0.5, 0.5))
    stage = Stage("augment", halve, Pictures(targets=Targets(), keeps_size=True, white=255))
    np.testing.assert_allclose(stage.apply([sample], np.array([0]), str)[0]["image"], 100.25, rtol=1e-6)
    with pytest.raises(ConfigError, match="clamps floats .* reach 200"):
        Stage("augment", halve, Pictures(targets=Targets(), keeps_size=True)).try_out(sample, "it", 2)


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda image: None, "a NoneType. Return one Pillow image"),
        (lambda image: (image, image), "a tuple.*views"),
        (ImageOps.grayscale, "1 channel.* which has 3"),
        (lambda image: np.asarray(image) / 255, "float64 values .* Leave normalising"),
        (v2.Resize(5), "5x5 pixels.* leave resize and crop unset"),
        (WholeSample(lambda sample: sample["image"]), "must return the sample's dict"),
        (WholeSample(lambda sample: {"image": sample["image"]}), "without 'index', 'label', 'name'"),
    ],
)
def test_a_wrong_result_is_named_with_the_file_and_the_fix(make, augment, message):
    with pytest.raises(ConfigError, match=rf"For .*set/cat/.*, augment returned .*{message}"):
        make(augment=augment).setup()


def test_mistakes_in_a_batch_name_their_files(make):
    with pytest.raises(ConfigError, match=r"pixels for .*set/.*, and .* for .*set/.*End it with a crop"):
        epochs(make(crop=None, augment=ImageOps.invert))
    with pytest.raises(ZeroDivisionError, match=r"augment raised this for .*set/owl/"):
        epochs(make(augment=WholeSample(lambda sample: sample | {"odd": 1 / (int(sample["label"]) - 2)})))
    with pytest.raises(ConfigError, match="Give it to augment"):
        make(transform=pipeline())


@pytest.mark.slow
def test_a_config_names_every_kind(tmp_path):
    def named(path, **arguments):
        return {"class_path": path, "init_args": arguments}

    albumentations()
    train = str(write_files(tmp_path / "set", class_files()))
    options = {"train": train, "resize": 16, "dtype": "uint8", "num_workers": 0, "palette": [[0, 0, 0], "#ff0000", 9]}
    options["augment"] = [
        named("albumentations.Compose", transforms=[named("albumentations.VerticalFlip", p=1.0)]),
        named("albumentations.HorizontalFlip", p=1.0),
        named("torchvision.transforms.v2.RandomHorizontalFlip", p=1.0),
        "PIL.ImageOps.invert",
    ]
    options["eval_augment"] = named("feedline.WholeSample", function="copy.copy")
    Path("mine.yaml").write_text(yaml.safe_dump({"data": named("feedline.datamodules.ImageDataModule", **options)}))
    flags = ["--model=feedline.testing.probe.Probe", "--trainer.max_steps=1", "--trainer.logger=false"]
    for config in ("mine.yaml", "config.yaml"):  # the second is what the first run saves
        data = trainer.run_command("fit", [f"--config={config}", *flags, "--trainer.accelerator=cpu"]).datamodule
        changed, usual = (data.batch("train", [0], augment=each)["image"] for each in (True, False))
        assert torch.equal(changed, 255 - usual.flip(-2))
