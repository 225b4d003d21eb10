"""What `PredictionWriter` makes of a model's outputs."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import DataLoader

from feedline import ConfigError, DataError, Ragged
from feedline.callbacks import PredictionWriter
from feedline.datamodules import DatasetDataModule, ImageDataModule, SequenceDataModule
from feedline.errors import MissingExtraError
from feedline.predictions.formats import parquet, spreadsheets
from feedline.testing.probe import quiet_trainer
from feedline.util.extras import import_extra
from support import children
from support.pictures import encoded, picture, write_files
from support.predictions import Returns, column, predict, read_rows

CLASSES = ["cat", "dog", "émeu"]
NAMES = [f"{number}.png" for number in range(5)]
TABLES = ["out.csv", "out.jsonl", "out.parquet", "out.xlsx"]


def pictures(names=NAMES, **options):
    """Picture n has the level 10 n."""
    files = {name: encoded(np.full((4, 4, 3), 10 * number, np.uint8)) for number, name in enumerate(names)}
    arguments = {"predict": write_files(Path("new"), files), "classes": CLASSES, "batch_size": 2, "num_workers": 0}
    return ImageDataModule(**arguments | options)


def numbers(batch):
    return (batch["image"][:, 0, 0, 0] / 10).long()


def logits(batch):
    return 2.0 * torch.nn.functional.one_hot(numbers(batch) % 3, 3) - 0.5


def left_behind():
    return sorted(set(os.listdir()) - {"new"})


@pytest.mark.parametrize("path", TABLES)
def test_each_format_holds_a_named_row_for_each_sample(path):
    def step(batch):
        return {"label": logits(batch).softmax(1), "pair": numbers(batch)[:, None] + torch.tensor([0.1, 0.5])}

    rows = predict(step, pictures(), path)
    assert list(rows[0]) == ["index", "name", "label", "probability", "pair"]
    assert column(rows, "name") == NAMES and column(rows, "index") == list(range(5))
    assert column(rows, "label") == ["cat", "dog", "émeu", "cat", "dog"]
    assert column(rows, "probability") == pytest.approx([np.e**2 / (np.e**2 + 2)] * 5)
    pair = rows[3]["pair"]
    assert pair == "[3.1, 3.5]" if path in ("out.csv", "out.xlsx") else pair == pytest.approx([3.1, 3.5])
    assert left_behind() == [path]


@pytest.mark.parametrize(
    ("step", "last"),
    [
        (logits, {"label": "dog", "score": 1.5}),
        (lambda batch: logits(batch).sigmoid(), {"label": "dog", "score": pytest.approx(0.817574)}),
        (lambda batch: logits(batch).log_softmax(1), {"label": "dog", "probability": pytest.approx(0.786986)}),
        (lambda batch: logits(batch).softmax(1).bfloat16(), {"label": "dog", "probability": pytest.approx(0.78, 0.01)}),
        (lambda batch: numbers(batch) % 3, {"label": "dog"}),
        (lambda batch: logits(batch).numpy(), {"label": "dog", "score": 1.5}),
        (lambda batch: numbers(batch).numpy() % 3, {"label": "dog"}),
        (lambda batch: numbers(batch) / 8, {"prediction": 0.5}),
        (lambda batch: numbers(batch)[:, None].float().repeat(1, 2), {"prediction": [4, 4]}),
        (lambda batch: {"embedding": logits(batch)}, {"embedding": [-0.5, 1.5, -0.5]}),
        (lambda batch: [name.upper() for name in batch["name"]], {"text": "4.PNG"}),
        (lambda batch: {"name": batch["name"], "a": {"b": numbers(batch) > 3}}, {"a.b": True}),
        (lambda batch: {"name": ["Ada"] * len(batch["name"])}, {"predicted_name": "Ada"}),
        (lambda batch: {"loss": numbers(batch) * torch.nan}, {"loss": None}),
        (lambda batch: Ragged.from_sets([torch.arange(n) for n in numbers(batch)]), {"prediction": [0, 1, 2, 3]}),
    ],
)
def test_only_a_distribution_is_called_a_probability_and_only_classes_get_names(step, last):
    assert predict(step, pictures())[-1] == {"index": 4, "name": "4.png"} | last


def test_scores_that_only_began_like_probabilities_are_not_left_blank():
    sigmoids = torch.tensor([[1, 0, 0], [0, 1, 0], [0.9, 0.8, 0], [0, 0, 1], [0, 0, 1]])
    with pytest.raises(ConfigError, match="added up to 1 in the first batch"):
        predict(lambda batch: sigmoids[numbers(batch)], pictures())
    assert left_behind() == []


def test_several_labels_give_names_and_scores_but_no_probability():
    table = "file_name,cat,dog\n" + "".join(f"{name},{n % 2},{n // 3}\n" for n, name in enumerate(NAMES))
    write_files(Path("new"), {"labels.csv": table})
    data = pictures(train="new/labels.csv", predict="new/*.png", columns={"label": ["cat", "dog"]}, classes=None)
    data.setup("fit")
    rows = predict(lambda batch: {"label": (numbers(batch)[:, None] - torch.tensor([0.5, 3.5])).sigmoid()}, data)
    assert column(rows, "label") == [[], ["cat"], ["cat"], ["cat"], ["cat", "dog"]]
    assert rows[0]["scores"] == pytest.approx([0.377541, 0.029312], abs=1e-6) and "probability" not in rows[0]


def test_masks_are_run_lengths_at_the_stored_size():
    stored = np.zeros((8, 12, 3), np.uint8)
    stored[2:6, 4:] = 255
    write_files(Path(), {"new/a.png": encoded(stored), "masks/a.png": encoded(stored[..., 0] // 255)})
    data = ImageDataModule(train="new", masks="masks", predict="new", resize=(4, 6), num_workers=0)
    [row] = predict(lambda batch: {"mask": (batch["image"][:, 0] > 128).long()}, data)
    mask = np.repeat(row["mask"]["values"], row["mask"]["counts"]).reshape(row["mask"]["size"])
    assert np.array_equal(mask, stored[..., 0] // 255)


def test_names_survive_as_tuple_and_a_transform_that_drops_them():
    assert column(predict(lambda batch: batch[0].mean((1, 2, 3)), pictures(as_tuple=["image"])), "name") == NAMES
    bare = pictures(eval_transform=lambda batch: {"image": batch["image"]})
    assert column(predict(numbers_as_floats, bare, "other.jsonl"), "name") == NAMES


def numbers_as_floats(batch):
    return numbers(batch).float()


@pytest.mark.filterwarnings("ignore:.*damaged")
def test_named_sets_and_skipped_files():
    write_files(Path("other"), {"a.png": b"broken", "b.png": encoded(picture(0, (4, 4)))})
    rows = predict(numbers_as_floats, pictures(NAMES[:1], predict={"one": "new", "two": "other"}, on_error="skip"))
    assert [(row["set"], row["index"], row["name"]) for row in rows] == [("one", 0, "0.png"), ("two", 1, "b.png")]


def test_segments_say_where_they_start():
    soundfile.write("talk.wav", np.zeros(250), 8000)
    whole = predict(lambda batch: batch["input_length"], SequenceDataModule(predict="talk.wav", num_workers=0))
    assert whole == [{"index": 0, "name": "talk", "prediction": 250}]
    cut = SequenceDataModule(predict="talk.wav", segment_length=100, num_workers=0)
    assert column(predict(lambda batch: batch["input_length"], cut, "cut.jsonl"), "start") == [0, 100, 200]


def test_any_dataset_and_any_loader():
    expected = [{"index": number, "prediction": 2 * number} for number in range(5)]
    assert predict(lambda batch: 2 * batch, DataLoader(range(5), batch_size=2)) == expected
    data = DatasetDataModule(predict=range(5), batch_size=2, num_workers=0)
    assert predict(lambda batch: 2 * batch, data, "other.jsonl") == expected


# Spreadsheets

TEXTS = ["=1+1", "-x", "@a", "'=a", "'tis", "007", "2024-01-02", "MARCH1", 'a,"b"\nc', "数字"]


def write_texts(path):
    return column(
        predict(lambda batch: [TEXTS[n] for n in batch], DataLoader(range(len(TEXTS)), batch_size=4), path), "text"
    )


@pytest.mark.parametrize("path", TABLES[1:])
def test_text_is_exact_and_typed_as_text(path):
    assert write_texts(path) == TEXTS


def test_csv_changes_only_formulas_and_says_what_excel_would_convert():
    with pytest.warns(UserWarning, match="'007'.*xlsx"):
        assert write_texts("out.csv") == ["'=1+1", "'-x", "'@a", "''=a", *TEXTS[4:]]


def test_a_name_that_is_not_utf8():
    rows = predict(numbers_as_floats, pictures([os.fsdecode(b"caf\xe9.png")]), "out.parquet")
    assert column(rows, "name") == ["caf\\udce9.png"]


def test_what_a_sheet_cannot_hold_is_refused(monkeypatch):
    with pytest.raises(DataError, match="40,000 characters"):
        predict(lambda batch: ["a" * 40_000], DataLoader(range(1)), "out.xlsx")
    monkeypatch.setattr(spreadsheets, "_MOST_ROWS", 3)
    with pytest.raises(DataError, match="3 predictions at most"):
        predict(lambda batch: batch, DataLoader(range(4)), "out.xlsx")
    assert left_behind() == []


def test_parquet_takes_a_type_that_shows_only_in_a_later_group(monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)

    def step(batch):
        return {"boxes": [torch.ones(n // 2, 4) for n in batch], "words": [["a"] * int(n // 3) for n in batch]}

    rows = predict(step, DataLoader(range(4)), "out.parquet")
    assert column(rows, "boxes") == [[], [], [[1] * 4], [[1] * 4]] and column(rows, "words") == [[], [], [], ["a"]]
    assert pyarrow.parquet.read_metadata("out.parquet").num_row_groups == 4
    assert predict(step, DataLoader(range(1)), "out.parquet", overwrite=True) == rows[:1]
    with pytest.raises(ConfigError, match="one type"):
        predict(lambda batch: {"a": ["x" if batch else 1.5]}, DataLoader(range(2)), "mixed.parquet")


# Mistakes and failures


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda batch: None, "returned NoneType"),
        (lambda batch: (logits(batch), numbers(batch)), "returned tuple"),
        (lambda batch: [{"labels": 1}] * 2, "take 1 off torchvision's"),
        (lambda batch: {"loss": torch.tensor(1.0)}, "one value for the whole batch"),
        (lambda batch: {"loss": "ab"}, "one value for the whole batch"),
        (lambda batch: logits(batch).T, "3 entries for a batch of 2"),
        (lambda batch: {"a": [Image.new("L", (1, 1))] * 2}, "type Image"),
        (lambda batch: {str(batch["name"]): numbers(batch)}, "same keys"),
        (lambda batch: numbers(batch), "label 3 is no class"),
    ],
)
def test_outputs_that_make_no_table(step, message):
    with pytest.raises((ConfigError, DataError), match=message):
        predict(step, pictures())
    assert left_behind() == []


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("out.txt", "must name a format"),
        ("s3://bucket/out.csv", "local file"),
        ("out.json", "need a DetectionDataModule"),
        ("new/0.png/out.csv", "Cannot write"),
    ],
)
def test_wrong_paths_are_refused_before_any_step(path, message):
    with pytest.raises((ConfigError, DataError), match=message):
        predict(pytest.fail, pictures(), path)
    assert left_behind() == []


def test_a_missing_extra_is_named_before_any_step(monkeypatch):
    import_extra.cache_clear()
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    with pytest.raises(MissingExtraError, match="'excel' extra"):
        predict(pytest.fail, pictures(), "out.xlsx")


@pytest.mark.parametrize("path", TABLES)
def test_only_earlier_predictions_are_overwritten_and_only_when_asked(path):
    first = predict(logits, pictures(), path)
    with pytest.raises(DataError, match="already exists"):
        predict(pytest.fail, pictures(), path)
    with pytest.raises(ZeroDivisionError):
        predict(lambda batch: [1 / (4 - int(n)) for n in numbers(batch)], pictures(), path, overwrite=True)
    assert read_rows(path) == first and left_behind() == [path]
    assert predict(numbers_as_floats, pictures(), path, overwrite=True)[4]["prediction"] == 4
    Path(path).write_text("index,name,label\n0,a.png,cat\n")
    with pytest.raises(DataError, match="is data"):
        predict(pytest.fail, pictures(), path, overwrite=True)


@pytest.mark.parametrize("train", ["labels.csv", "link.csv", "*.csv"])
def test_predictions_that_have_become_training_data_are_not_overwritten(train):
    predict(logits, pictures(), "labels.csv")
    Path("link.csv").symlink_to("labels.csv")
    writer = PredictionWriter("labels.csv", overwrite=True)
    with pytest.raises(DataError, match="is data"):
        quiet_trainer(callbacks=[writer]).predict(Returns(pytest.fail), pictures(train=train))


def test_a_file_that_appears_meanwhile_stays_and_so_do_the_predictions():
    def step(batch):
        Path("out.jsonl").write_text("mine")
        return logits(batch)

    with pytest.raises(DataError, match="has appeared") as raised:
        predict(step, pictures())
    assert Path("out.jsonl").read_text() == "mine"
    assert len(read_rows(str(raised.value).rpartition(" ")[2].rstrip("."))) == 5


def test_a_loop_that_ends_early_writes_nothing():
    with pytest.raises(DataError, match="after 1 of 3 batches"):
        predict(lambda batch: [next(iter(range(2 - int(n)))) for n in numbers(batch)], pictures())
    assert left_behind() == []


def stopped_by(number, folder):
    def step(batch):
        if batch[0] == 4000:
            os.kill(os.getpid(), number)
        return batch

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    os.chdir(folder)
    yield predict(step, DataLoader(range(5000), batch_size=1000))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_run_leaves_nothing_that_looks_complete(number):
    process, _ = children.start(stopped_by, number, os.getcwd())
    process.join(120)
    assert process.exitcode == {signal.SIGKILL: -9, signal.SIGTERM: 143, signal.SIGINT: 1}[number]
    files = [path for path in Path().rglob("*") if path.is_file()]
    if number == signal.SIGKILL:
        [part] = files
        assert part.name == "part" and part.parent.name.startswith(".out.jsonl.unfinished-")
        assert json.loads(part.read_text().splitlines()[3000])["index"] == 3000  # it was written as it went
    else:
        assert left_behind() == []
