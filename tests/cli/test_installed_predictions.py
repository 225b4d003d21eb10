"""From an installed wheel, three commands take a folder of real files to a table of predictions on new ones."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image, ImageOps
from test_install import borrowing_environment, copy_of_the_checkout, run, wheel_from_sdist
from torchmetrics.functional.text import word_error_rate
from torchvision.ops import box_iou

from support.predictions import column, read_rows

pytestmark = pytest.mark.slow

_SECONDS = 900
_SIDES = ("xmin", "ymin", "xmax", "ymax")


@pytest.fixture(autouse=True)
def without_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    borrowing_environment(folder / "environment")(wheel_from_sdist(copy_of_the_checkout(folder / "checkout")))
    shutil.rmtree(folder / "checkout")
    return folder / "environment/bin/feedline"


def three_commands(command, *, inspect=(), fit=()):
    """On the folders "own" and "new", of which the first is gone before the last command."""
    with open("own.yaml", "w") as config:
        subprocess.run([command, "inspect", "own", *inspect], stdout=config, check=True, timeout=_SECONDS)
    run(command, "fit", "--config=own.yaml", "--resume=first", "--trainer.devices=1", *fit, timeout=_SECONDS)
    shutil.rmtree("own")
    run(command, "predict", "--resume=first", "new", "--output=predictions.csv", timeout=_SECONDS)
    return read_rows("predictions.csv")


def copy_files(folder, pattern, target):
    for file in folder.glob(pattern):
        place = Path(target, file.relative_to(folder))
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place)


def test_photographs(command, real_data):
    """The new ones are the mirror images of those that it has trained on."""
    kinds = ["monarch", "ostrich", "tench"]
    Path("new").mkdir()
    for number, kind in enumerate(kinds):
        [file] = real_data.glob(f"photos/*_{kind}.JPEG")
        ImageOps.mirror(Image.open(file)).save(f"new/IMG_{number}.jpg")
        for quality in range(80, 90):
            Path("own", kind).mkdir(parents=True, exist_ok=True)
            Image.open(file).save(f"own/{kind}/{quality}.jpg", quality=quality)
    fit = ["--trainer.max_steps=12", "--data.batch_size=12"]
    rows = three_commands(command, inspect=["--model=resnet18.a1_in1k"], fit=fit)
    assert [(row["name"], row["label"]) for row in rows] == [(f"IMG_{n}.jpg", kind) for n, kind in enumerate(kinds)]
    assert all(1 / 3 < probability <= 1 for probability in column(rows, "probability"))


def test_speech(command, real_data):
    corpus = real_data / "speech-corpora/LibriSpeech"
    chapter = corpus / "test-clean/1089/134691"
    copy_files(corpus / "test-other", "**/*.*", "own")
    copy_files(chapter, "*.flac", "new")
    fit = ["--trainer.max_steps=1", "--trainer.num_sanity_val_steps=0", "--data.max_batch_seconds=6"]
    rows = three_commands(command, inspect=["--model=facebook/wav2vec2-base-960h"], fit=fit)
    spoken = dict(line.split(" ", 1) for line in (chapter / "1089-134691.trans.txt").read_text().splitlines())
    assert column(rows, "name") == list(spoken)
    assert word_error_rate(column(rows, "text"), list(spoken.values())) < 0.2


def test_detection(command, real_data):
    """Blood smears of 640x480, of which the model sees a quarter of the width."""
    smears = real_data / "targets/voc"
    copy_files(smears, "[AJ]*/*_000[0-2]?.*", "own")
    copy_files(smears / "JPEGImages", "*_0003?.jpg", "new")
    rows = three_commands(command, fit=["--trainer.max_steps=100", "--data.size=160", "--data.batch_size=4"])
    assert column(rows, "name") == ["BloodImage_00030.jpg", "BloodImage_00035.jpg"]
    overlaps = []
    for row in rows:
        assert "RBC" in json.loads(row["labels"])
        annotation = ElementTree.parse(smears / "Annotations" / row["name"].replace(".jpg", ".xml"))
        true = [[float(box.findtext(side)) for side in _SIDES] for box in annotation.iter("bndbox")]
        overlaps += box_iou(torch.tensor(json.loads(row["boxes"])), torch.tensor(true)).amax(1).tolist()
    assert statistics.median(overlaps) > 0.5
