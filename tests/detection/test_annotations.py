"""What each format holds, and what is wrong with it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import DetectionDataModule, ImageDataModule
from feedline.datamodules.detection.formats import listing_files
from support import objects
from support.objects import Scene, coco_json, numbers, scenes, whole, write
from support.pictures import encoded, write_files, zip_bytes


def module(source, **options):
    return DetectionDataModule(train=source, num_workers=0, **options)


def written(files):
    return write_files(Path("set").absolute(), files)


def with_json(stored, count=2):
    return written({f"{each.name}.png": each.file for each in scenes(count)} | {"all.json": json.dumps(stored)})


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_masks_equal_pycocotools_for_any_polygon_and_for_run_lengths():
    stored, random, expected = coco_json(scenes(1)), np.random.default_rng(0), []
    first, stored["annotations"] = stored["annotations"][0], []
    for number in range(300):
        corners = [random.uniform(-6, (70, 46), (random.integers(3, 9), 2)) for _ in range(1 + number % 2)]
        polygons = [each.round(number % 3).ravel().tolist() for each in corners]
        runs = coco_masks.merge(coco_masks.frPyObjects(polygons, 40, 64))
        expected.append(coco_masks.decode(runs))
        edges = np.flatnonzero(np.diff(expected[-1].T.ravel(), prepend=0, append=2))
        counts = {0: runs["counts"].decode(), 1: np.diff(edges, prepend=0).tolist()}.get(number % 10)
        segmentation = {"size": [40, 64], "counts": counts} if counts else [*polygons, [1, 1, 9, 9]]
        stored["annotations"].append(first | {"segmentation": segmentation, "iscrowd": int(bool(counts))})
    batch = whole(module(with_json(stored, 1), targets=["masks"]))
    np.testing.assert_array_equal(batch["masks"].values, np.array(expected, bool))
    assert batch["crowd"].values.tolist() == [number % 10 < 2 for number in range(300)]


@pytest.mark.parametrize("target", ["masks", "keypoints"])
def test_yolos_polygons_and_poses_equal_cocos(target):
    more = "kpt_shape: [3, 3]\nflip_idx: [0, 2, 1]" if target == "keypoints" else ""
    sources = written(objects.yolo(scenes(5), target, more)), write("COCO", scenes(5), "coco")
    ours, theirs = (whole(module(each, targets=[target], mirror=True), augment=True) for each in sources)
    for key in ("boxes", target):
        torch.testing.assert_close(ours[key].values, theirs[key].values, atol=1e-4, rtol=0)


def test_ids_are_recovered_and_images_may_lie_anywhere():
    written({"notes/a.json": json.dumps(coco_json(scenes(2)))})
    Path("pictures.zip").write_bytes(zip_bytes({f"some/{each.name}.png": each.file for each in scenes(2)}))
    with pytest.raises(DataError, match="Name their folder in image_root"):
        module("set/notes/a.json").setup()
    data = module("set/notes/a.json", image_root={"train": "pictures.zip"})
    assert data.category_ids == [2, 5, 9] and whole(data)["image_id"].tolist() == [100, 101]


def test_a_folder_of_images_finds_its_labels_and_their_names():
    root = write("YOLO", scenes(3))
    assert module(root / "images/train").classes == ["cat", "dog", "hen"]
    (root / "data.yaml").unlink()
    assert module(root).classes == ["0", "1", "2"]
    assert whole(module(root, classes=["c", "b", "a"]))["labels"].values.tolist() == [0, 1, 0, 2]


def test_annotations_are_parsed_once_and_again_when_they_change(monkeypatch):
    source = with_json(stored := coco_json(scenes(2)))
    before = whole(module(source))["boxes"].values
    with monkeypatch.context() as patch:
        patch.setattr(listing_files, "read_coco", lambda *_: pytest.fail("parsed again"))
        assert whole(module(source))["boxes"].values.equal(before)
    stored["annotations"][0]["bbox"][0] += 1
    assert whole(module(with_json(stored)))["boxes"].values[0, 0] == before[0, 0] + 1


def test_label_files_read_the_same_however_they_were_saved():
    files = objects.yolo(scenes(2), more="download: touch ran")
    expected = whole(module(written(files)))["boxes"].values
    text = files["labels/train/000.txt"]
    written({"labels/train/000.txt": f"\ufeff\n{text}\n \n{text}\n".replace("\n", "\r\n")})
    assert whole(module("set"))["boxes"].values.equal(expected) and os.listdir() == ["set"]


def test_slight_overhang_is_clipped_and_difficult_objects_are_marked():
    xml = objects.voc_xml(Scene(0)).replace(">50<", ">67.5<").replace("<name>dog", "<difficult>1</difficult><name>dog")
    batch = whole(module(written({"a.png": Scene(0).file, "a.xml": xml})))
    assert batch["boxes"].values[1].tolist() == [32, 10, 64, 36] and batch["crowd"].values.tolist() == [False, True]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"bbox": [40, 5, 60, 9]}, r"Annotation 1000 of .*all\.json .* far outside its image"),
        ("annotations", {"bbox": [9, 5, -3, 9]}, r"Annotation 1000 of .* a negative one"),
        ("annotations", {"bbox": [9, 5, None]}, r"Annotation 1000 of .* four numbers"),
        ("annotations", {"category_id": 3}, r"Annotation 1000 of .* category_id 3"),
        ("annotations", {"image_id": 7}, r"Annotation 1000 of .* the image 7, which is not listed"),
        ("annotations", {"segmentation": []}, r"Annotation 1000 of .* no segmentation"),
        ("annotations", {"segmentation": {"size": [40, 64], "counts": [3]}}, r"Annotation 1000 of .* do not add up"),
        ("images", {"file_name": "gone.png"}, r"The image 100 of .*all\.json is 'gone\.png', which .* lacks"),
        ("images", {"file_name": "gone/001.png"}, r"The image 100 of .* is 'gone/001\.png', which .* lacks"),
        ("images", {"width": 60}, r"000\.png is 64 wide and 40 high, but .*all\.json states 60 and 40"),
    ],
)
@pytest.mark.sampled(2)
def test_what_is_wrong_in_json_is_named_by_its_id_or_skipped(key, change, message):
    stored = coco_json(scenes(2))
    stored[key][0] |= change
    with pytest.raises(DataError, match=message):
        module(with_json(stored), targets=["masks"]).setup()
    with pytest.warns(UserWarning, match=message):
        assert numbers(whole(module("set", targets=["masks"], on_error="skip")))[-1] == 1


ENTITY = '<?xml version="1.0"?>\n<!DOCTYPE a [<!ENTITY pet "cat">]>\n<annotation>&pet;</annotation>'


@pytest.mark.parametrize(
    ("kind", "name", "content", "message"),
    [
        ("YOLO", "labels/train/001.txt", "\n0 12 18 16 24", r"Line 2 of .*001\.txt has the value 12, .* no pixels"),
        ("YOLO", "labels/train/001.txt", "3 .5 .5 .1 .1", r"Line 1 of .*001\.txt has the class 3, where 0 to 2"),
        ("YOLO", "labels/train/001.txt", "0 .5 .5 .1", r"Line 1 of .*001\.txt has 3 values"),
        ("YOLO", "labels/train/001.txt", "cat .5 .5 .1 .1", r"Line 1 of .*001\.txt has the row"),
        ("YOLO", "labels/train/001.txt", "0 1 .5 .9 .1", r"Line 1 of .*001\.txt .* far outside"),
        ("YOLO", "labels/train/gone.txt", "0 .5 .5 .1 .1", r"gone\.txt annotates an image that is not there"),
        ("VOC", "Annotations/001.xml", ENTITY, r"001\.xml: its line 2 declares the XML entity 'pet'"),
        ("VOC", "Annotations/001.xml", "<annotation>\n<a>", r"001\.xml: it is damaged XML .*line 2"),
        ("VOC", "Annotations/001.xml", objects.voc_xml(Scene(1)).replace(">50<", ">90<"), r"Line 4 of .* far outside"),
        ("VOC", "Annotations/001.xml", objects.voc_xml(Scene(0)), r"001\.png is 56 wide .*001\.xml states 64"),
        ("VOC", "ImageSets/Main/train.txt", "000\n\ngone", r"Line 3 of .*train\.txt lists 'gone'"),
    ],
)
@pytest.mark.sampled(2)
def test_what_is_wrong_in_a_label_file_is_named_by_its_line(kind, name, content, message):
    with pytest.raises(DataError, match=message):
        module(write_files(write(kind, scenes(2)), {name: content})).setup()


def test_annotations_refer_to_the_upright_image():
    (exif := Image.Exif())[274] = 6
    upright = np.zeros((40, 64, 3), np.uint8)
    upright[6:30, 4:20] = 255
    source = written({"a.jpg": encoded(np.rot90(upright), "JPEG", exif=exif), "a.xml": objects.voc_xml(Scene(0))})
    assert whole(module(source))["image"][0][:, 6:30, 4:20].min() > 200
    with pytest.raises(DataError, match="set exif=True"):
        module(source, exif=False).setup()


def test_the_format_of_a_tables_boxes_is_told_by_their_numbers_or_asked_for():
    expected = whole(module(write("COCO", scenes(5), "coco")))["boxes"].values
    corners = objects.parquet(scenes(5), lambda *box: box)
    with pytest.raises(DataError, match="Set box_format"):
        module(written(corners)).setup()
    assert whole(module("set", box_format="xyxy"))["boxes"].values.equal(expected)
    sized = objects.parquet(scenes(5), lambda *box: box, height=lambda s: s.size[0], width=lambda s: s.size[1])
    assert whole(module(written(sized)))["boxes"].values.equal(expected)


def test_targets_that_a_source_lacks_are_refused():
    source = write("YOLO", scenes(2))
    for target, message in {"masks": "a box and no polygon", "keypoints": "has no keypoints"}.items():
        with pytest.raises(DataError, match=message):
            module(source, targets=[target]).setup()
    source = written(objects.yolo(scenes(2), "keypoints", "kpt_shape: [3, 3]"))
    with pytest.raises(ConfigError, match="Set mirrored_keypoints"):
        module(source, targets=["keypoints"], mirror=True).setup()
    module(source, targets=["keypoints"], mirror=True, mirrored_keypoints=[0, 2, 1]).setup()


@pytest.mark.parametrize(
    ("kind", "inside"),
    [
        *(("YOLO", ""), ("YOLO", "data.yaml"), ("VOC", ""), ("Roboflow's YOLO", ""), ("Darknet", "")),
        *(("zipped VOC", ""), ("COCO", "annotations/instances_train2017.json")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*are no classes")
@pytest.mark.sampled(3)
def test_image_data_module_names_the_right_module(kind, inside):
    source = write(kind, [*scenes(2), *scenes(2, "val", 3)])
    with pytest.raises(DataError, match="Read it with DetectionDataModule"):
        ImageDataModule(train=source / inside).setup()
    assert ImageDataModule(train=source, labelled=False, columns={"text": None}).records("train").labels is None


@pytest.mark.parametrize("kind", objects.FORMATS)
@pytest.mark.sampled(13)
def test_inspect_counts_objects(kind, capsys):
    assert main(["inspect", str(write(kind, [*scenes(6), *scenes(3, "val", 6)]))]) == 0
    report = capsys.readouterr().out
    for line in ("3: cat (4), dog (2), hen (2)", "8 small", "2 image(s) have none", "val: 3 samples", "DetectionData"):
        assert line in report
