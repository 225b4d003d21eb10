"""`feedline inspect` tells images and their masks from two classes."""

from pathlib import Path

import numpy as np
import pytest

from feedline.cli import main
from support.inspecting import Inspected, files, photo
from support.pictures import encoded, write_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_masks(images, masks, level, numbers=range(12), ending=".png", kind="PNG"):
    """The left half of each mask has this level."""
    mask = np.zeros((16, 16, *np.shape(level)), np.uint8)
    mask[:, :8] = level
    pictures = {f"{images}/{n}.png": photo(n) for n in numbers}
    return pictures | {f"{masks}/{n}{ending}": encoded(mask, kind) for n in numbers}


# The files, and the class of each mask's left half.
SEGMENTATION = {
    "class numbers": (lambda: with_masks("images", "masks", 3), 3),
    "black and white": (lambda: with_masks("Images", "Labels", 255, ending="_mask.png"), 1),
    "JPEG": (lambda: with_masks("images", "masks", 255, ending=".jpg", kind="JPEG"), 1),
    "in each split": (
        lambda: with_masks("train/images", "train/masks", 2) | with_masks("val/images", "val/masks", 2, (20, 21)),
        2,
    ),
    "splits in each": (
        lambda: with_masks("images/train", "masks/train", 2) | with_masks("images/val", "masks/val", 2, (20, 21)),
        2,
    ),
}


@pytest.mark.parametrize("layout", SEGMENTATION)
def test_images_and_masks_are_no_two_classes(layout, capsys):
    members, number = SEGMENTATION[layout]
    seen = Inspected(capsys, members())
    model = seen.config["model"]
    assert model["class_path"].endswith("Segmenter") and model["init_args"]["classes"] == number + 1
    assert len(seen.data.dataset("train")) + len(seen.data.dataset("val")) == len(members()) // 2
    for split in ("train", "val"):
        batch = seen.data.batch(split, [0])
        assert "label" not in batch and batch["mask"][0, 0].tolist() == [number] * 8 + [0] * 8


def test_masks_in_colour_are_told_to_get_a_palette(capsys):
    write_files(Path("set"), with_masks("images", "masks", (128, 0, 0)))
    assert main(["inspect", "set"]) == 1 and "--data.palette" in capsys.readouterr().err


def test_people_with_and_without_a_mask_are_two_classes(capsys):
    assert Inspected(capsys, files("png", {"mask": 6, "no_mask": 6})).data.classes == ["mask", "no_mask"]
