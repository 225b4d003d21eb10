"""Evaluation sees what training did, and a checkpoint from before a default changed keeps its batches."""

from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from torchvision.transforms import v2

from feedline.cli import trainer
from feedline.datamodules import ImageDataModule
from feedline.examples.fine_tuning import recipe_of
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.augmenting import painted
from support.pictures import encoded, picture, write_files

SIZES = [(50, 101), (99, 40), (37, 37), (20, 23)]


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path, {f"{n}.png": encoded(picture(n, size)) for n, size in enumerate(SIZES)})


def through(transform, photos):
    return torch.stack([transform(Image.open(file)) for file in sorted(photos.iterdir())])


@pytest.mark.parametrize("eval_resize", [True, False])
def test_a_random_resized_crop_brings_the_usual_resize(photos, eval_resize):
    data = ImageDataModule(val=photos, random_resized_crop=True, crop=14, dtype="uint8", eval_resize=eval_resize)
    usual = v2.Compose([v2.Resize(16) if eval_resize else v2.Identity(), v2.CenterCrop(14), v2.PILToTensor()])
    assert torch.equal(data.batch("val", range(4))["image"], through(usual, photos))


@pytest.mark.parametrize("crop_pct", [1.0, 0.875])
@pytest.mark.parametrize("mode", ["border", "squash", "center"])
@pytest.mark.sampled(3)
def test_recipe_of_equals_timm(photos, mode, crop_pct):
    import timm

    overlay = {"crop_mode": mode, "crop_pct": crop_pct, "input_size": (3, 32, 32)}
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    theirs = through(timm.data.create_transform(**timm.data.resolve_model_data_config(network)), photos)
    data = ImageDataModule(train=photos, random_resized_crop=True, **recipe_of(network))
    torch.testing.assert_close(data.batch("train", range(4))["image"], theirs)
    assert data.batch("train", range(4), augment=True)["image"].shape == theirs.shape


class Preset(ImageDataModule):
    def __init__(self, **options):
        super().__init__(**options)


@pytest.fixture
def earlier(tmp_path):
    """The arguments of a run whose checkpoint lacks the newer ones, and a batch that they gave then."""
    root = painted(tmp_path)["train"].parent
    options = {"train": str(root / "images"), "masks": str(root / "masks"), "crop": 40, "random_resized_crop": True}
    options |= {"num_workers": 0, "batch_size": 2}
    data = ImageDataModule(**options, eval_resize=False, mask_fill=0)
    (run := quiet_trainer(max_steps=1)).fit(Probe(), data)
    run.save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt")
    for stored in (checkpoint["datamodule_hyper_parameters"], checkpoint["ImageDataModule"]["settings"]):
        del stored["eval_resize"], stored["mask_fill"], stored["exif"]
    torch.save(checkpoint, "old.ckpt")
    return options, evaluated(data)


def evaluated(data):
    return data.meaning()["settings"]["mask_fill"], plain(data.batch("train", range(4)))


@pytest.mark.parametrize("kind", [ImageDataModule, Preset])
def test_an_earlier_checkpoint_keeps_its_settings_and_hands_them_on(earlier, kind):
    options, expected = earlier
    assert evaluated(kind(**options))[1] != expected[1]
    assert evaluated(kind.load_from_checkpoint("old.ckpt")) == expected
    (run := quiet_trainer(max_steps=2)).fit(Probe(), data := kind(**options), ckpt_path="old.ckpt")
    run.save_checkpoint("new.ckpt")
    assert evaluated(data) == evaluated(kind.load_from_checkpoint("new.ckpt")) == expected
    assert kind.load_from_checkpoint("old.ckpt", mask_fill=-100).hparams["mask_fill"] == -100
    data.drop_meaning()
    assert evaluated(data) == evaluated(kind(**options))


@pytest.mark.slow
def test_a_named_run_keeps_them_on_each_start(earlier):
    options, expected = earlier
    config = {"data": {"class_path": "feedline.datamodules.ImageDataModule", "init_args": options}}
    Path("old.yaml").write_text(yaml.safe_dump(config))
    flags = ["--config=old.yaml", "--model=feedline.testing.probe.Probe", "--trainer.logger=false", "--resume=run"]
    for more in (["--trainer.max_steps=2", "--ckpt_path=old.ckpt"], ["--trainer.max_steps=3"]):
        assert (
            evaluated(trainer.run_command("fit", [*flags, *more, "--trainer.accelerator=cpu"]).datamodule) == expected
        )
