"""A checkpoint owns the meaning of its data. These also pin `feedline.lightning_internals.checkpoints`."""

import pickle
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch.cli import LightningCLI

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import (
    CombinedDataModule,
    Feature,
    ImageDataModule,
    LMDBDataModule,
    PointCloudDataModule,
    SequenceDataModule,
    TrajectoryDataModule,
)
from feedline.testing.probe import quiet_trainer
from support.checkpoints import Seen, fit, pictures, served
from support.pictures import write_files

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes", "ignore:LightningCLI's args")


def sounds(folder, *levels, rate=8000, text="ab"):
    Path(folder).mkdir(exist_ok=True)
    for level in levels:
        soundfile.write(f"{folder}/{level}.wav", np.full(rate // 100, level / 128), rate)
    Path(folder, "metadata.csv").write_text("file_name,text\n" + "".join(f"{each}.wav,{text}\n" for each in levels))
    return folder


def episode(folder, number, offset):
    Path(folder).mkdir(exist_ok=True)
    with h5py.File(f"{folder}/episode_{number}.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = np.array([[-1.0], [1.0]]) + offset
    return folder


def robot(folder):
    return TrajectoryDataModule(train=folder, normalize={"action": "mean_std"})


# Statistics and preprocessing


@pytest.mark.parametrize("train", [None, "absent", "changed"])
def test_computed_image_statistics_need_no_training_data(train):
    fit(ImageDataModule(train=pictures("train", 10, 30), mean="compute", std="compute"))
    pictures("changed", 100, 200)
    batch = served(ImageDataModule(train=train, test=pictures("test", 40), mean="compute", std="compute"))
    assert batch["image"].unique().tolist() == [(40 - 20) / 10]


def test_computed_statistics_may_be_typed_in():
    fit(ImageDataModule(train=pictures("train", 10, 30, 32), mean="compute"))
    assert served(ImageDataModule(test=pictures("test", 40), mean=24.01))["image"].max() == pytest.approx(15.99)
    with pytest.raises(ConfigError, match="mean was 'compute'"):
        served(ImageDataModule(test="test", mean=25))


def test_a_converted_database_that_lacks_a_class_is_refused():
    for name, values in {"train": (10, 31), "same": (12, 33), "lacking": (41,)}.items():
        main(["convert", pictures(name, *values), f"{name}_db"])
    fit(LMDBDataModule(train="train_db"))
    assert served(LMDBDataModule(test="same_db"))["label"].tolist() == [0, 1]
    assert served(ImageDataModule(test="lacking"))["label"].tolist() == [1]
    with pytest.raises(DataError, match="other classes than training's"):
        served(LMDBDataModule(test="lacking_db"))


def test_without_a_checkpoint_computed_statistics_need_training_data():
    with pytest.raises(ConfigError, match="Set train"):
        ImageDataModule(test=pictures("test", 40), mean="compute").setup()


def test_what_is_not_given_is_the_checkpoints_and_the_model_learns_its_classes_in_setup():
    fit(ImageDataModule(train=pictures("train", 10, 31), mean=20, scale=0.5, crop=4, channels=3))
    data = ImageDataModule(test=pictures("test", 41, mode="L"))
    data.batch_size = 5
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", ".*lacks the classes")
        quiet_trainer().test(model := Seen(), data, ckpt_path="run.ckpt", verbose=False)
    assert torch.equal(model.batches[0]["image"], torch.full((1, 3, 4, 4), 10.5))
    assert model.classes == ["ant", "bee"] and data.batch_size == 5


def test_grey_test_pictures_get_the_channels_of_training():
    fit(ImageDataModule(train=pictures("train", 10, 31)))
    assert served(ImageDataModule(test=pictures("test", 41, mode="L")))["image"].shape == (1, 3, 8, 8)


def test_a_larger_crop_is_asked_for_and_another_mean_is_refused():
    fit(ImageDataModule(train=pictures("train", 10, 31), mean="imagenet", crop=4))
    test = pictures("test", 40, 41)
    assert served(ImageDataModule(test=test, crop=6, mean=[123.675, 116.28, 103.53]))["image"].shape[-1] == 6
    assert served(ImageDataModule(test=test, crop=None))["image"].shape[-1] == 8
    with pytest.raises(ConfigError, match="mean was 'imagenet' and is now 127"):
        served(ImageDataModule(test=test, mean=127))


def test_a_subclass_follows_its_parents_checkpoint_and_is_never_built_again():
    class Mine(ImageDataModule):
        def __init__(self, folder, **options):
            super().__init__(test=folder, **options)

    fit(ImageDataModule(train=pictures("train", 10, 31), mean=20))
    assert served(Mine(pictures("test", 41), mean=20))["label"].tolist() == [1]
    with pytest.raises(ConfigError, match="mean was 20"):
        served(Mine("test"))


def test_a_shapes_scaling_is_the_checkpoints():
    write_files(Path("shapes"), {"a.xyz": "0 0 0\n8 0 0\n"})
    fit(PointCloudDataModule(train="shapes", points=2, unit_ball=True))
    assert served(PointCloudDataModule(test="shapes"))["points"].abs().max() == 1
    with pytest.raises(ConfigError, match="unit_ball was True"):
        served(PointCloudDataModule(test="shapes", unit_ball=False))


def test_speech_keeps_its_statistics_characters_and_rate():
    def module(folder, **source):
        inputs = [Feature(folder, ".wav", normalize=True)]
        return SequenceDataModule(**source, inputs=inputs, tokenizer="characters")

    fit(module("train", train=sounds("train", 10, 30, text="abc")))
    shutil.rmtree("train")
    batch = served(module("test", test=sounds("test", 40, text="cb")))
    assert batch["input"].unique().tolist() == [2] and batch["tokens"].tolist() == [[4, 3]]
    assert served(module("fast", test=sounds("fast", 40, rate=16000)))["input_length"].tolist() == [80]
    soundfile.write("fast/41.wav", np.zeros(80), 8000)
    Path("fast/metadata.csv").write_text("file_name,text\n40.wav,a\n41.wav,b\n")
    assert served(module("fast", test="fast"))["input_length"].tolist() == [80, 80]
    for wrong, message in (({"sample_rate": 16000}, "at 8000 Hz"), ({"tokenizer": list("cba")}, "other ids")):
        with pytest.raises(ConfigError, match=message):
            served(SequenceDataModule(test="test", inputs=[Feature("test", ".wav", normalize=True)], **wrong))
    with pytest.raises(ConfigError, match="inputs was"):
        served(SequenceDataModule(test="test"))


def test_another_tokenizer_function_is_refused():
    fit(SequenceDataModule(train=sounds("train", 10, 30), tokenizer=lambda text: list(text.encode())))
    assert served(SequenceDataModule(test="train", tokenizer=lambda text: list(map(ord, text))))["tokens"][0, 0] == 97
    with pytest.raises(ConfigError, match="other ids"):
        served(SequenceDataModule(test="train", tokenizer=lambda text: [ord(each) - 96 for each in text]))


def test_a_transform_that_the_checkpoint_cannot_hold_must_be_given_or_declined():
    fit(ImageDataModule(train=pictures("train", 10, 31), eval_transform=lambda batch: batch))
    with pytest.raises(ConfigError, match="eval_transform=None"):
        served(ImageDataModule(test="train"))
    assert len(served(ImageDataModule(test="train", eval_transform=None))["name"]) == 2


def test_a_mixtures_modules_keep_their_own_statistics_in_training_order_and_alone():
    fit(CombinedDataModule(modules=[robot(episode("a", 0, 3)), robot(episode("b", 0, 7))]))
    episode("a", 1, 100)
    with pytest.raises(ConfigError, match="Keep the modules in training's order"):
        CombinedDataModule.load_from_checkpoint("run.ckpt", modules=[robot("b"), robot("a")])
    loaded = CombinedDataModule.load_from_checkpoint("run.ckpt", modules=[robot("a"), robot("b")])
    assert [each.denormalize("action", torch.zeros(1)).item() for each in loaded.modules] == [3, 7]
    alone = TrajectoryDataModule(train="b", test=episode("new", 0, 8), normalize={"action": "mean_std"})
    assert served(alone)["action"].flatten().tolist() == [0, 2]


def test_statistics_that_a_checkpoint_lacks_come_only_from_its_own_data():
    def loaded():
        return TrajectoryDataModule.load_from_checkpoint("run.ckpt", train="a", normalize={"action": "mean_std"})

    fit(robot(episode("a", 0, 3)), loader=True)
    assert loaded().denormalize("action", torch.zeros(1)).item() == 3
    episode("a", 1, 100)
    data = loaded()
    for _ in range(2):
        with pytest.raises(ConfigError, match="holds no statistics"):
            data.denormalize("action", torch.zeros(1))


def test_a_checkpoint_is_read_once(monkeypatch):
    fit(ImageDataModule(train=pictures("train", 10, 31)))
    loads, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *given, **named: loads.append(1) or load(*given, **named))
    served(ImageDataModule(test="train"))
    assert len(loads) == 1


def test_a_command_line_takes_what_was_not_typed():
    def shape(*flags):
        options = ["test", "--data.test=train", "--ckpt_path=run.ckpt", "--trainer.logger=false", *flags]
        return LightningCLI(Seen, ImageDataModule, args=options, save_config_callback=None).model.batches[0]["image"]

    fit(ImageDataModule(train=pictures("train", 10, 31), crop=4, mean=10))
    assert shape().shape[-1] == 4 and shape().min() == 0 and shape("--data.crop=null").shape[-1] == 8


def test_a_new_run_forgets_a_checkpoint_that_was_only_tested():
    fit(ImageDataModule(train=pictures("old", 10, 31), mean="compute", crop=4))
    data = ImageDataModule(train=pictures("new", 100, 102), test=pictures("test", 40), mean="compute")
    assert served(data)["image"].shape[-1] == 4
    image = fit(data).batch("test", [0])["image"]
    assert image.shape[-1] == 8 and image.max() == 40 - 101 and data.classes == ["ant"] and data.hparams["crop"] is None


def test_a_mixtures_checkpoint_serves_one_module_and_the_other_way_round():
    def module(train, mean=10):
        return ImageDataModule(train=pictures(train, 10, 31), mean=mean)

    def alone():
        return ImageDataModule(test=pictures("test", 41))

    fit(CombinedDataModule(modules=[module("a"), module("b")]))
    batches = [served(alone())]
    fit(module("a"))
    batches.append(served(CombinedDataModule(modules=[alone()])))
    assert [(batch["label"].item(), batch["image"].max().item()) for batch in batches] == [(1, 31)] * 2
    fit(CombinedDataModule(modules=[module("a"), module("b", mean=20)]))
    with pytest.raises(ConfigError, match="which one to follow"):
        served(alone())


def test_a_bare_loader_is_refused_if_the_checkpoint_means_other_batches():
    fit(ImageDataModule(train=pictures("train", 10, 31)))
    assert served(ImageDataModule(test=pictures("whole", 40, 41)).test_dataloader())["label"].tolist() == [0, 1]
    with pytest.raises(ConfigError, match="Give the Trainer the DataModule"):
        served(ImageDataModule(test=pictures("lacking", 41)).test_dataloader())


def test_the_checkpoints_column_is_the_label_and_numbered_folders_are_its_numbers():
    pictures("set", 10, 12, 14)
    Path("set/t.csv").write_text("file,label,fine,fold\nant/010.png,0,2,1\nant/012.png,0,1,2\nant/014.png,0,4,3\n")
    folds = {"train": "set/t.csv", "val": "set/t.csv", "columns": {"label": "fine", "split": "fold"}}
    with pytest.warns(UserWarning, match="left out of training"):
        fit(ImageDataModule(**folds, splits={"train": None, "val": "1"}))
    assert served(ImageDataModule(test="set/t.csv"))["label"].tolist() == [2, 1, 4]
    Path(pictures("numbered", 41), "bee").rename("numbered/4")
    assert served(ImageDataModule(test="numbered"))["label"].tolist() == [4]
    with pytest.raises(ConfigError, match="was trained on the split '2'"):
        served(ImageDataModule(**folds, test="set/t.csv", splits={"train": None, "test": "2"}))


def test_a_subclass_pickles_without_what_only_its_constructor_was_given():
    assert pickle.loads(pickle.dumps(Found(find=lambda: pictures("train", 10)))).classes == ["ant"]


class Found(ImageDataModule):
    def __init__(self, find):
        super().__init__(train=find())


# Arguments that plainly do not suit the data


def test_values_for_pixels_on_0_to_1_are_refused_or_taken_as_such():
    options = {"train": pictures("train", 51), "mean": 0.5, "std": 0.25}
    with pytest.raises(ConfigError, match="pixel_range=1"):
        ImageDataModule(**options).setup()
    for pixel_range, expected in ((1, (0.2 - 0.5) / 0.25), (255, (51 - 0.5) / 0.25)):
        image = ImageDataModule(**options, pixel_range=pixel_range).batch("train", [0])["image"]
        assert image.unique().item() == pytest.approx(expected)
