import csv
import io
import json
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import soundfile
import torch
import wandb
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, SubsetRandomSampler

from feedline import ConfigError
from feedline.callbacks import SummarizeEvery, TestEvery, ValidateEvery, VisualizeEvery
from feedline.media import Audio, Image, PointCloud, Table, Video
from feedline.previews.files import safe_name
from feedline.testing.probe import quiet_trainer
from support.lmdbs import pillow_pixels
from support.models import Noisy
from support.wandb_runs import history

RAMP = torch.linspace(0, 1, 48).reshape(3, 4, 4)
TONE = np.sin(np.arange(800) / 5) / 2
POINTS = torch.tensor([[0.0, 1, 2], [3, 4, 5.5]])


class Artist(Noisy):
    def visualize(self, kind, batch):
        return {
            "image": Image(RAMP.bfloat16().float().requires_grad_(), caption="a ramp"),
            "images": [Image(RAMP[0]), Image(RAMP[1] > 0.5)],
            "video": Video([RAMP, 1 - RAMP, RAMP], fps=5),
            "audio": Audio(TONE, 8000),
            "clips": [Audio(TONE, 8000)] * 2,
            "cloud": PointCloud(POINTS, colors=(1.0, 0, 0)),
            "../table": Table(["index", "note"], [[batch["index"][-1], "=1+1"], [-2.5, 'naïve, "007"']]),
        }


def check_files(image, video, audio):
    assert abs(pillow_pixels(image) - RAMP.numpy() * 255).max() < 1.1
    with PIL.Image.open(video) as frames:
        frames.seek(1)
        assert (frames.n_frames, frames.info["duration"]) == (3, 200)
        assert abs(np.asarray(frames.convert("RGB")).transpose(2, 0, 1) - (1 - RAMP.numpy()) * 255).max() < 1
    with wave.open(str(audio)) as sound:
        assert sound.getframerate() == 8000
        np.testing.assert_allclose(np.frombuffer(sound.readframes(800), "<i2") / 32768, TONE, atol=2e-5)


def test_a_wandb_run_holds_every_type_on_the_axis_of_the_metrics(module, tmp_path):
    callbacks = [ValidateEvery(2), TestEvery(3), SummarizeEvery(6), VisualizeEvery(4), VisualizeEvery(3, kind="art")]
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    trainer = quiet_trainer(
        max_steps=8, accumulate_grad_batches=2, callbacks=callbacks, logger=logger, log_every_n_steps=1
    )
    trainer.fit(Artist(), module())
    wandb.finish()
    rows = history(tmp_path)

    def logged(key):
        return {row["trainer/global_step"]: row[key] for row in rows if key in row}

    assert list(logged("loss")) == list(range(8))
    assert logged("val_step") == {1: 2, 3: 4, 5: 6, 7: 8} and logged("test_step") == {2: 3, 5: 6}
    assert logged("summary/passes") == {5: 2}
    for split in ("train", "val", "augmented"):
        assert list(logged(f"batch/{split}/image")) == [3, 7]
        assert pillow_pixels(logged(f"batch/{split}/image")[7]["file"])[:, 4:100, 4:100].std() > 50

    types = {"image": "image-file", "images": "images/separated", "video": "video-file", "audio": "audio-file"}
    types |= {"cloud": "object3D-file", safe_name("../table"): "table-file"}
    for name, wandb_type in types.items():
        assert {step: entry["_type"] for step, entry in logged(f"art/val/{name}").items()} == {
            2: wandb_type,
            5: wandb_type,
        }
    image, _, video, audio, cloud, table = (logged(f"art/val/{name}")[5] for name in types)
    check_files(image["file"], video["file"], audio["file"])
    assert image["caption"] == "step 6: a ramp"
    assert json.loads(cloud["file"].read_text()) == [[0, 1, 2, 255, 0, 0], [3, 4, 5.5, 255, 0, 0]]
    assert json.loads(table["file"].read_text())["data"] == [[4, "=1+1"], [-2.5, 'naïve, "007"']]
    assert not list(tmp_path.glob("*/*/media"))


@pytest.mark.parametrize("with_logger", [False, True])
def test_files_with_any_other_logger_or_none(module, with_logger):
    logger = CSVLogger("logs", "name") if with_logger else False
    quiet_trainer(max_steps=3, callbacks=[VisualizeEvery(3, kind="art")], logger=logger).fit(Artist(), module())
    folder = Path("logs/name/version_0" if with_logger else "", "media/art/train")
    check_files(*(next(folder.glob(f"{name}/step_00000003.[pgw]*")) for name in ("image", "video", "audio")))
    assert (folder / "image/step_00000003.txt").read_text() == "a ramp\n" and len(list(folder.glob("images/*"))) == 2
    header, points = (folder / "cloud/step_00000003.ply").read_text().split("end_header\n")
    assert "element vertex 2" in header and points == "0 1 2 255 0 0\n3 4 5.5 255 0 0\n"
    with next(folder.glob("*table*/*.csv")).open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["index", "note"], ["19", "'=1+1"], ["-2.5", 'naïve, "007"']]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"train": [0, 10, 19], "val": [0, 2, 4], "test": [0, 5, 10]}),
        ({"overfit": [7, 2]}, {"train": [7, 2]}),
    ],
)
def test_the_same_evenly_spaced_samples_every_time(module, options, expected):
    model = Noisy()
    quiet_trainer(max_steps=4, callbacks=[VisualizeEvery(2, kind="blank", samples=3, test=True)]).fit(
        model, module(**options)
    )
    assert model.calls["visualize"][1:] == [(step, indices) for step in (2, 4) for indices in expected.values()]
    assert {path.name for path in Path("media/blank").iterdir()} == set(expected)


def test_a_subset_sampler_narrows_the_samples(module):
    model, samples = Noisy(), module().dataset("train")
    loaders = [DataLoader(samples, 4, sampler=SubsetRandomSampler(part)) for part in (range(8), range(12, 20))]
    quiet_trainer(max_steps=1, callbacks=[VisualizeEvery(1, kind="blank", samples=2)]).fit(model, *loaders)
    assert model.calls["visualize"][1:] == [(1, [0, 7]), (1, [12, 19])]


def test_models_that_take_tuples(module):
    class Tupled(Noisy):
        def training_step(self, batch, batch_idx):
            return super().training_step(dict(zip(("label", "image"), batch, strict=True)), batch_idx)

        def visualize(self, kind, batch):
            return Table(["label"], batch[0][:, None])

    callbacks = [VisualizeEvery(1, samples=2), VisualizeEvery(1, kind="labels", samples=2)]
    quiet_trainer(max_steps=1, callbacks=callbacks).fit(
        Tupled(), module(val=None, as_tuple=["label", "image"], shuffle=False)
    )
    assert Path("media/batch/augmented/image/step_00000001.txt").read_text() == "0, 1, 2, 3\n"
    assert Path("media/labels/train/step_00000001.csv").read_text().split()[1:] == ["0", "19"]


@given(st.text(), st.text())
def test_any_text_is_one_safe_file_name(first, second):
    name = safe_name(first)
    assert Path(name).name == name and name.strip(". ") == name and len(name.encode()) < 255
    assert not set(name) & set('/\\:*?"<>|\0\n')
    assert (name == safe_name(second)) == (first == second)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Image(np.zeros((8, 8, 3))),
        lambda: Image(np.full((8, 8), 200)),
        lambda: Video(np.zeros((8, 8))),
        lambda: Audio(np.zeros((2, 8000)), 8000),
        lambda: Audio(np.arange(100), 8000),
        lambda: PointCloud(np.zeros((5, 4))),
        lambda: Table(["a"], [[1, 2]]),
    ],
)
def test_media_of_the_wrong_shape_or_scale_are_refused(make):
    with pytest.raises(ConfigError):
        make()


def test_pictures_and_audio_reach_tensorboard(module):
    pixels = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)
    samples = np.array([0, 1000, -32768, 32767], np.int16)

    class Shows(Noisy):
        def visualize(self, kind, batch):
            return {
                "pictures": [Image(pixels, "# <b>one</b>"), Image(pixels[0])],
                "sound": Audio(samples, 8000),
                "film": Video(np.stack([pixels] * 2)),
                "cloud": PointCloud(np.eye(3)),
                "table": Table(["a"], [[1]]),
            }

    logger = TensorBoardLogger("logs")
    quiet_trainer(max_steps=4, logger=logger, callbacks=[VisualizeEvery(2, kind="art")]).fit(Shows(), module())
    events = EventAccumulator(logger.log_dir).Reload()
    assert [each.step for each in events.Images("art/train/film")] == [1, 3]
    for number, expected in enumerate([pixels, pixels[[0, 0, 0]]]):
        shown = PIL.Image.open(io.BytesIO(events.Images(f"art/val/pictures/{number}")[0].encoded_image_string))
        assert np.array_equal(np.asarray(shown).transpose(2, 0, 1), expected)
    heard, rate = soundfile.read(io.BytesIO(events.Audio("art/train/sound")[0].encoded_audio_string), dtype="int16")
    assert rate == 8000 and np.abs(heard.astype(int) - samples).max() <= 1
    (caption, _) = events.Tensors("art/train/pictures/0/caption/text_summary")
    assert caption.tensor_proto.string_val == [b"    # <b>one</b>"]
    assert Path(logger.log_dir, "media/art/train/table/step_00000002.csv").exists()
