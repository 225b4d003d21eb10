"""The rules of every source, on each format of annotations. Their samples have objects, and no one label."""

import pytest

from feedline import DataError
from feedline.datamodules import DetectionDataModule
from feedline.testing.probe import Probe, quiet_trainer
from support.objects import CLASSES, FORMATS, numbers, scenes, whole, write
from support.pictures import write_files

ROOT = [*scenes(6), *scenes(3, "val", 6), *scenes(2, "test", 9)]
every_format = pytest.mark.parametrize("kind", FORMATS)


def module(**arguments):
    return DetectionDataModule(**arguments, num_workers=0)


def names_of(data, split):
    return {data.classes[label] for label in whole(data, split)["labels"].values.tolist()}


@every_format
@pytest.mark.sampled(3)
def test_a_source_gives_the_split_of_its_argument_with_what_was_stored(kind):
    source = write(kind, ROOT)
    data = module(train=source, val=source, test=source, predict=source, splits={"predict": "val"}, dtype="uint8")
    assert data.classes == list(CLASSES)
    for split, own in {"train": ROOT[:6], "val": ROOT[6:9], "test": ROOT[9:], "predict": ROOT[6:9]}.items():
        batch = whole(data, split)
        assert numbers(batch) == [int(image[0, 0, 0]) for image in batch["image"]] == [each.number for each in own]
        for scene, boxes, labels in zip(own, batch["boxes"], batch["labels"], strict=True):
            assert labels.tolist() == [label for label, _ in scene.objects]
            assert boxes.flatten().tolist() == pytest.approx([x for _, box in scene.objects for x in box], abs=1e-4)


@every_format
@pytest.mark.sampled(7)
def test_a_source_without_a_training_split_is_read_whole_only_as_train_alone(kind):
    source = write(kind, scenes(4, "val"))
    assert numbers(whole(module(train=source))) == [0, 1, 2, 3]
    with pytest.raises(DataError, match="has no 'train' split"):
        module(train=source, val=source).setup()


@pytest.mark.parametrize("kind", ["VOC", "YOLO's lists"])
def test_what_evaluation_names_is_left_out_of_training(kind):
    source = write(kind, [*scenes(6), *scenes(2, "val", 3)])
    with pytest.warns(UserWarning, match="2 "):
        assert numbers(whole(module(train=source, val=source))) == [0, 1, 2, 5]


@every_format
@pytest.mark.sampled(7)
def test_classes_are_matched_by_name_and_an_unknown_one_is_named(kind):
    train = write(kind, scenes(6))
    val = write(kind, scenes(2, "val", classes=("hen", "owl", "cat")), "other")
    with pytest.raises(DataError, match=r"of .*other.* has the class 'owl'.*unknown_classes='append'"):
        module(train=train, val=val).setup()
    data = module(train=train, val=val, unknown_classes="append")
    assert data.classes == [*CLASSES, "owl"] and whole(data, "val")["labels"].values.tolist() == [2, 3, 2, 0]
    data = module(train=train, val=val, unknown_classes="unlabelled", classes=CLASSES[::-1])
    assert whole(data, "val")["labels"].values.tolist() == [0, -1, 0, 2]


def test_a_list_of_sources_is_one_split():
    data = module(
        train=[write("COCO", scenes(3)), write("VOC", scenes(2, first=3, classes=("owl", "cat", "dog")), "b")]
    )
    assert data.classes == [*CLASSES, "owl"] and numbers(whole(data)) == [0, 1, 2, 3, 4]
    assert whole(data)["labels"].values.tolist() == [0, 1, 0, 2, 3, 1, 3, 0]


def test_a_checkpoints_classes_ids_and_preprocessing_win():
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Probe(), trained := module(train=write("COCO", scenes(6)), size=32, mean="compute"))
    trainer.save_checkpoint("run.ckpt")
    data = module(val=write("VOC", scenes(1, "val", classes=("hen", "dog", "cat")), "other"))
    quiet_trainer().validate(Probe(), data, ckpt_path="run.ckpt", verbose=False)
    assert (data.classes, data.category_ids) == (list(CLASSES), [2, 5, 9])
    assert whole(data, "val")["labels"].values.tolist() == [2, 1]
    assert whole(data, "val")["image"].equal(trained.batch("train", [0])["image"])


@pytest.mark.parametrize("kind", ["COCO", "Parquet", "JSON Lines"])
def test_a_stored_column_becomes_a_key_and_a_field(kind):
    source = write(kind, scenes(3))
    data = module(train=source, columns={"tongue": "lang"})
    assert whole(data)["tongue"] == data.field("train", "tongue").tolist() == ["l0", "l1", "l2"]
    with pytest.raises(DataError, match="names 'absent'"):
        module(train=source, columns={"tongue": "absent"}).setup()


def test_a_picture_that_is_not_read_is_an_error_or_is_counted():
    source = write_files(write("YOLO", scenes(3)), {"images/train/raw.cr2": b""})
    with pytest.raises(DataError, match=r"raw\.cr2 is not read"):
        module(train=source).setup()
    with pytest.warns(UserWarning, match="Skipping 1 file"):
        assert numbers(whole(module(train=source, on_error="skip"))) == [0, 1, 2]


def test_only_predict_needs_no_annotations(tmp_path):
    pictures = write_files(tmp_path, {f"any/{each.name}.png": each.file for each in scenes(2)})
    batch = whole(module(predict=pictures, targets=["masks"], size=32), "predict")
    assert batch["image"].shape == (2, 3, 32, 32) and batch["boxes"].counts.tolist() == [0, 0]
    with pytest.raises(DataError, match="has images, but no annotations"):
        module(train=pictures).setup()
