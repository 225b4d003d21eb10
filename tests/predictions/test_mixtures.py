"""A mixture's rows have its class numbering, and each module's own geometry."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from feedline.datamodules import CombinedDataModule, ImageDataModule, SequenceDataModule
from support.pictures import encoded, write_files
from support.predictions import column, predict

ANIMALS = {"pets": ["cat", "dog"], "farm": ["dog", "hen"]}
SHARED = ["cat", "dog", "hen"]


def pictures(name, **options):
    files = {f"{kind}/{name}.png": encoded(np.full((6, 6, 3), len(name), np.uint8)) for kind in ANIMALS[name]}
    return ImageDataModule(train=write_files(Path(name), files), predict=name, **options)


def recordings(name):
    for kind in ANIMALS[name]:
        Path(name).mkdir(exist_ok=True)
        soundfile.write(f"{name}/{kind}.wav", np.zeros(400), 8000)
    return SequenceDataModule(train=name, predict=name, labels=r"^(\w+)", pack=False)


def says_hen(batch):
    return torch.tensor([[0.1, 0.2, 0.7]]).expand(len(batch["index"]), 3)


@pytest.mark.parametrize("module", [pictures, recordings])
def test_named_modules_get_the_classes_of_the_mixture(module):
    data = CombinedDataModule(modules={name: module(name) for name in ANIMALS}, num_workers=0)
    rows = predict(says_hen, data)
    assert data.classes == SHARED and column(rows, "label") == ["hen"] * 4
    assert [(row["source"], row["index"]) for row in rows] == [(name, n) for name in ANIMALS for n in range(2)]


def test_a_module_without_labels_gets_them_too():
    new = ImageDataModule(predict=write_files(Path("new"), {"a.png": encoded(np.zeros((6, 6, 3), np.uint8))}))
    trained = {name: pictures(name) for name in ANIMALS}
    rows = predict(says_hen, CombinedDataModule(modules=trained | {"new": new}, num_workers=0))
    assert (rows[-1]["source"], rows[-1]["name"], rows[-1]["label"]) == ("new", "a.png", "hen")


def segmented(name, **geometry):
    """Three pictures of 8x8 pixels."""
    write_files(Path(name), {f"{n}.png": encoded(np.zeros((8, 8, 3), np.uint8)) for n in range(3)})
    write_files(Path(f"{name}_masks"), {f"{n}.png": encoded(np.zeros((8, 8), np.uint8)) for n in range(3)})
    return ImageDataModule(train=name, masks=f"{name}_masks", predict=name, **geometry)


def without_source(batch):
    return {key: values for key, values in batch.items() if key != "source"}


@pytest.mark.parametrize("transform", [None, without_source])
def test_a_batch_of_two_modules_is_restored_by_each(transform):
    modules = [segmented("shrunk", resize=4), segmented("cropped", crop=4)]
    data = CombinedDataModule(modules=modules, batch_size=4, eval_transform=transform, num_workers=0)
    rows = predict(lambda batch: {"mask": torch.ones(len(batch["index"]), 4, 4, dtype=torch.long)}, data)
    assert column(rows, "source") == list("000111") and column(rows, "index") == [0, 1, 2] * 2
    masks = [np.repeat(mask["values"], mask["counts"]).reshape(mask["size"]) for mask in column(rows, "mask")]
    assert [mask.shape for mask in masks] == [(8, 8)] * 6
    assert [(mask == 1).sum() for mask in masks] == [64] * 3 + [16] * 3
