import re
from pathlib import Path

import pytest
import wandb
import yaml

from feedline.cli import main
from feedline.datamodules import ImageDataModule
from support import pictures
from support.lmdbs import datum, image_file, pillow_pixels, random_images, write_datums, write_entries
from support.wandb_runs import history


def inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping 1 of")
def test_the_report_is_right_and_its_config_trains(tmp_path, capsys):
    images = random_images(30, (3, 10, 12)) // 2 + 3
    images[:, 2] = 200
    entries = {b"%08d_x\n.png" % number: datum(image[::-1], number % 3) for number, image in enumerate(images)}
    entries[b"00000030_\nbad"] = b"\x08"
    entries[b"00000031_small"] = datum(images[0, ::-1, :9, :9], 4)
    entries[b"00000032_small"] = datum(images[1, ::-1, :9, :9], 4)
    printed = inspect(capsys, write_entries(tmp_path / "no: #1\nyes", entries))
    for fact in ("records: 33", "3x10x12 (30), 3x9x9 (2)", "values: 3 to 200", "4 different numbers from 0 to 4"):
        assert fact in printed
    assert "damaged: 1" in printed and "record 30" in printed and "probably BGR" in printed
    assert (pillow_pixels(re.search(r"preview: (.+)", printed)[1])[2, 4:80, 4:90] == 200).all()

    data = yaml.safe_load(printed)["data"]["init_args"]
    assert data["train"] == str(tmp_path / "no: #1\nyes") and (data["resize"], data["keep_aspect"]) == (10, True)
    assert data["mean"] == pytest.approx(images.mean((0, 2, 3)), abs=0.2) and data["std"][2] == 1
    Path("mine.yaml").write_text(printed)
    assert (
        main(
            [
                "fit",
                "--config=mine.yaml",
                "--trainer.max_steps=250",
                "--model.width=2",
                "--trainer.enable_progress_bar=false",
            ]
        )
        == 0
    )
    wandb.finish()
    assert {"val/accuracy", "batch/val/image", "summary/passes"} <= {key for row in history("runs") for key in row}


def test_sampling_an_unlabelled_single_file(tmp_path, capsys):
    entries = {b"%d" % number: image_file(image) for number, image in enumerate(random_images(20))}
    printed = inspect(capsys, write_entries(tmp_path / "bare", entries, subdir=False), "--sample=5", "--output=seen")
    assert "20, of which 5 were read" in printed and "labels: none" in printed and "--model YOUR" in printed
    assert Path("seen/image.png").is_file()


def test_real_databases(real_data, capsys):
    assert "1 (325), 0 (55)" in inspect(capsys, real_data / "lmdb/coiss/test_lmdb")
    assert "text recognition" in inspect(capsys, real_data / "lmdb/ocr/imgs.lmdb")
    assert "raw float32 (6)" in inspect(capsys, real_data / "caffe/imageset/float_data")


def test_paths_that_are_no_source(tmp_path, capsys):
    for path, message in [(tmp_path / "absent", "No such file"), (tmp_path, "no source that Feedline knows")]:
        assert main(["inspect", str(path)]) == 1 and message in capsys.readouterr().err


def test_it_counts_each_splits_classes_and_warns_of_copies(tmp_path, capsys):
    images = random_images(24)
    train = write_datums(tmp_path / "train", images[:20], [0] * 15 + [1] * 5)
    val = write_datums(tmp_path / "val", images[[21, 7, 22, 3]], [1, 1, 1, 0])
    assert main(["inspect", str(train), f"--val={val}"]) == 0
    Path("mine.yaml").write_text(printed := capsys.readouterr().out)
    assert main(["inspect", "--config=mine.yaml", "--data.classes=[cat, dog]"]) == 0
    assert (lines := capsys.readouterr().out.splitlines()) == [
        "train: 20 samples of 2 label(s), with 5 to 15 each: cat (15), dog (5)",
        "val: 4 samples of 2 label(s), with 1 to 3 each: cat (1), dog (3)",
        "WARNING: 2 sample(s) of 'val' are also in 'train', such as '00000001', which equals '00000007'.",
    ]
    assert f"# {lines[2]}\n" in printed and "0 (15), 1 (5)" in printed
    assert main(["inspect", "--config=mine.yaml", "--data.group_by=label"]) == 0
    assert "WARNING: 2 value(s) of 'label' are in both 'train' and 'val': 0, 1." in capsys.readouterr().out
    assert main(["inspect", str(train)]) == 0
    assert "#   val: 2 samples of 2 label(s)" in (printed := capsys.readouterr().out) and "WARNING" not in printed


@pytest.mark.parametrize("kind", pictures.KINDS)
def test_each_container_of_images_is_recognised(kind, tmp_path, capsys):
    printed = inspect(capsys, pictures.write_kind(kind, tmp_path / "set"))
    config = yaml.safe_load(printed)
    assert "records: 15" in printed and config["model"]["init_args"]["classes"] == 3
    data = ImageDataModule(**config["data"]["init_args"])
    assert sorted([*data.field("train", "label"), *data.field("val", "label")]) == [n // 5 for n in range(15)]
