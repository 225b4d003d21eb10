"""A run from before the newer image settings goes on with its own batches, or is refused by a rule's name."""

import numpy as np
import pytest
import tifffile
import torch
from torchvision.transforms import v2

from feedline import ConfigError
from feedline.datamodules import CombinedDataModule, ImageDataModule
from support.augmenting import painted


def earlier_state(data):
    next(iter(data.train_dataloader()))
    state = data.state_dict() | {"position": 2}
    for each in state.get("modules", [state]):
        for name in ImageDataModule.earlier_defaults:
            del each["settings"][name]
    return state


def test_its_views_are_still_transformed_together(tmp_path):
    options = {"train": painted(tmp_path)["train"], "resize": 8, "views": 2, "dtype": "uint8", "num_workers": 0}
    first, second, third = (ImageDataModule(**options, transform=v2.ColorJitter(0.9), batch_size=2) for _ in range(3))
    second.load_state_dict(earlier_state(first))
    third.load_state_dict(second.state_dict())
    views = [data.batch("train", [0], augment=True)["image"][0] for data in (first, second, third)]
    assert [torch.equal(*each) for each in views] == [False, True, True]


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("pixels", [np.ones((8, 8, 3), np.uint16), np.ones((2, 8, 8, 3), np.uint8)])
def test_one_on_deep_images_or_pages_is_refused(tmp_path, pixels, is_mixed):
    for number in range(4):
        tifffile.imwrite(tmp_path / f"{number}.tif", pixels, photometric="rgb")

    def module():
        data = ImageDataModule(train=tmp_path, batch_size=2, num_workers=0)
        return CombinedDataModule(modules=[data], batch_size=2, num_workers=0) if is_mixed else data

    (data := module()).load_state_dict(earlier_state(module()))
    with pytest.raises(ConfigError, match="older than the rule for 'deep images'"):
        data.train_dataloader()
    (newer := module()).train_dataloader()
    (data := module()).load_state_dict(newer.state_dict() | {"position": 2})
    assert next(iter(data.train_dataloader()))["image"].shape[0] == 2


class OwnResize(ImageDataModule):
    def __init__(self, train, eval_resize=20):
        super().__init__(train=train, crop=8, random_resized_crop=True, batch_size=2, num_workers=0)
        self.eval_resize = eval_resize


def test_a_subclass_keeps_its_own_attribute_of_a_newer_settings_name(tmp_path):
    train = painted(tmp_path)["train"]
    data = OwnResize(train)
    data.load_state_dict(earlier_state(OwnResize(train)))
    assert (data.eval_resize, data.meaning()["settings"]["eval_resize"]) == (20, False)
