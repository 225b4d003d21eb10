"""`classes` means the same in every source."""

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from feedline import ConfigError
from feedline.cli import main
from feedline.datamodules import (
    CIFAR10DataModule,
    CombinedDataModule,
    DatasetDataModule,
    LMDBDataModule,
    SceneDataModule,
    ScenePairDataModule,
    SequenceDataModule,
    VoxelDataModule,
)
from feedline.datamodules.scenes import generate_configurations, generate_scenes
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.lmdbs import random_images, write_datums
from support.speech import clips


def converted(folder, *names):
    for name in names:
        (folder / "pictures" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / "pictures" / name / "a.png")
    assert main(["convert", str(folder / "pictures"), str(folder / "lmdb")]) == 0
    return folder / "lmdb"


def caption(data):
    return data.preview(data.batch("train", [0, 1]))["image"].caption


def test_each_labelled_source_names_its_labels(tmp_path, database):
    pets = converted(tmp_path, "cat", "dog")
    assert LMDBDataModule(train=pets).classes == LMDBDataModule(test=pets).classes == ["cat", "dog"]
    assert DatasetDataModule(train=ImageFolder(tmp_path / "pictures")).classes == ["cat", "dog"]
    assert CombinedDataModule(modules=[LMDBDataModule(train=path) for path in (database, pets)]).classes == [
        "cat",
        "dog",
    ]
    assert CIFAR10DataModule(root=tmp_path).classes[:2] == ["airplane", "automobile"]
    assert SequenceDataModule(train=clips(tmp_path / "clips", 2, "yes_"), labels="^(...)").classes == ["yes"]
    assert ScenePairDataModule(train=generate_configurations(1, 2, 2)).classes == ["different", "same"]


def test_labels_without_names_have_no_classes(database):
    np.save("grids.npy", np.ones((2, 2, 2, 2)))
    scenes = SceneDataModule(train=generate_scenes("count", 2))
    for data in (LMDBDataModule(train=database), VoxelDataModule(train="grids.npy"), scenes):
        assert data.classes is None


def test_images_take_the_names_and_checkpoints_keep_them(tmp_path):
    write_datums(tmp_path / "cifar10_train_lmdb", random_images(2, (3, 32, 32)))
    data = CIFAR10DataModule(root=tmp_path, classes=["zero", "one"])
    quiet_trainer(max_steps=1, callbacks=[every_step("run")]).fit(Probe(), data)
    for each in (data, CIFAR10DataModule.load_from_checkpoint("run/1.ckpt")):
        assert each.classes == ["zero", "one"] and caption(each) == "zero, one"


def test_scenes_take_the_names():
    scenes = generate_scenes("identification", 2)
    data = SceneDataModule(train=scenes, classes=["moved", "kept"])
    assert caption(data) == ", ".join(data.classes[int(label)] for label in scenes.labels)
    with pytest.raises(ConfigError, match="label_type='float'"):
        SceneDataModule(train=scenes, classes=["moved", "kept"], label_type="float")


def test_names_that_contradict_are_refused(tmp_path):
    pets = converted(tmp_path, "cat", "dog")
    assert caption(LMDBDataModule(train=pets, classes=["Katze", "Hund"])) == "Katze, Hund"
    with pytest.raises(ConfigError, match="makes 'dog' the label 0, but .* stores it as 1"):
        LMDBDataModule(train=pets, classes=["dog", "cat"]).setup()


def test_bare_numbers_combine_only_with_classes_that_keep_theirs(tmp_path, database):
    def combine(*paths):
        return len(CombinedDataModule(modules=[LMDBDataModule(train=path) for path in paths]).dataset("train"))

    pets, birds = converted(tmp_path / "pets", "cat", "dog"), converted(tmp_path / "birds", "hen", "owl")
    assert combine(database, pets, pets) == 26
    with pytest.raises(ConfigError, match="labels of module 0 are bare numbers"):
        combine(database, pets, birds)


def test_numbered_speech_labels_do_not_combine_with_named_ones(tmp_path):
    folder = clips(tmp_path / "clips", 2, "yes_")
    modules = [SequenceDataModule(train=folder, labels=pattern) for pattern in (r"_(\d)", "^(...)")]
    for order in (modules, modules[::-1]):
        with pytest.raises(ConfigError, match="differ in the kind of classes"):
            CombinedDataModule(modules=order).setup()
