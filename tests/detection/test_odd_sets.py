"""Sets that are easily misread."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import DetectionDataModule
from feedline.datamodules.detection.formats.annotated import Object
from feedline.datamodules.detection.formats.coco_json import CocoJson
from feedline.examples.detector import Detector
from support import objects, servers
from support.objects import CLASSES, Scene, coco_json, numbers, scenes, whole, write
from support.pictures import write_files


def module(source, **options):
    return DetectionDataModule(train=source, num_workers=0, **options)


def written(files, root="set"):
    return write_files(Path(root).absolute(), files)


def with_json(stored, root="set", **options):
    return written({"000.png": Scene(0).file, "all.json": json.dumps(stored, **options)}, root)


def with_row(objects, **more):
    row = {"file_name": "000.png", "objects": objects, **more}
    return written({"000.png": Scene(0).file, "metadata.jsonl": json.dumps(row)})


def first_mask():
    mask = np.zeros((40, 64), bool)
    mask[6:30, 4:20] = True
    return mask


@pytest.mark.parametrize("options", [{"indent": 1, "sort_keys": True}, {"separators": (",", ":")}])
def test_polygons_are_found_however_the_json_is_spaced_and_may_be_pairs(options):
    stored = coco_json(scenes(1)) | {"info": 'no "segmentation": [[1, 2]]}'}
    stored["annotations"][0]["segmentation"] = [[4, 6], [2e1, 6], [20, 30], [4, 30]]
    masks = whole(module(with_json(stored, **options), targets=["masks"]))["masks"].values
    assert np.array_equal(masks[0], first_mask()) and masks[1].sum() == 18 * 26


@pytest.mark.parametrize("digits", [0, 1, 2, 13, 17])
def test_polygons_have_the_numbers_that_python_reads(digits):
    random = np.random.default_rng(digits)
    polygons = [random.uniform(0, 99, count).round(digits).tolist() for count in (6, 40, 8)]
    document = CocoJson(json.dumps({"segmentation": polygons}, indent=digits or None).encode(), keeps_polygons=True)
    found = document.with_segmentation(Object(0, 0, (0, 0, 99, 99)), document.stored, (99, 99))
    assert [each.tolist() for each in found.polygons] == polygons


def test_damaged_json_is_named_by_its_place_in_the_file():
    text = json.dumps(coco_json(scenes(1)))[:-1]
    with pytest.raises(DataError, match=rf"damaged JSON.*char {len(text)}\)"):
        module(written({"all.json": text}) / "all.json").setup()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": [[]]}, "no segmentation"),
        ({"segmentation": [[4, 6, 16, 24]]}, "no segmentation"),
        ({"keypoints": [12, 9, 7, 27, 17, 27]}, "x, y and a visibility"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "are fractions of the image"),
    ],
)
def test_json_that_would_give_empty_or_misplaced_targets_is_refused(change, message):
    stored = coco_json(scenes(1))
    stored["annotations"] = [stored["annotations"][0] | change]
    with pytest.raises(DataError, match=message):
        module(with_json(stored), targets=["masks", "keypoints"]).setup()


def test_a_repeated_category_counts_once_and_two_cannot_share_an_id():
    stored = coco_json(scenes(1))
    stored["categories"] *= 2
    assert module(with_json(stored)).classes == list(CLASSES)
    stored["categories"].append({"id": 2, "name": "owl"})
    with pytest.raises(DataError, match="'cat' and 'owl' the id 2"):
        module(with_json(stored)).setup()


def test_lvis_names_its_images_by_their_urls():
    stored = coco_json(scenes(1))
    stored["images"][0]["coco_url"] = f"http://127.0.0.1/val2017/{stored['images'][0].pop('file_name')}"
    source = written({"val2017/000.png": Scene(0).file, "lvis.json": json.dumps(stored)})
    assert whole(module(source / "lvis.json"))["boxes"].values[0].tolist() == [4, 6, 20, 30]


def test_a_tables_fractions_may_overhang_and_have_polygons():
    polygon = [0.11, 0.13, 0.87, 0.31, 0.43, 0.93]
    row = [{"bbox": [0.125, 0.25, 1.03, 0.75], "label": "cat", "segmentation": [polygon]}]
    batch = whole(module(with_row(row), box_format="xyxy", targets=["masks"]))
    assert batch["boxes"].values.tolist() == [[8, 10, 64, 30]]
    (runs,) = coco_masks.frPyObjects([np.multiply(polygon, [64, 40] * 3).tolist()], 40, 64)
    assert batch["masks"].values.sum() == coco_masks.area(runs)
    with pytest.raises(DataError, match="keypoints in pixels"):
        module(with_row([row[0] | {"keypoints": [12, 15, 2]}]), box_format="xyxy", targets=["keypoints"]).setup()


@pytest.mark.parametrize(("box", "size"), [([50, 30, 20, 12], {"height": 40, "width": 64}), ([10, 30, 20, 12], {})])
def test_a_tables_centres_are_not_taken_for_corners(box, size):
    with pytest.raises(DataError, match="Set box_format"):
        module(with_row([{"bbox": box, "label": "cat"}], **size)).setup()


@pytest.mark.parametrize(("kind", "name"), [("Darknet", "trainval"), ("COCO", "train_val")])
def test_trainval_is_neither_val_nor_a_reason_to_train_on_test(kind, name):
    source = write(kind, [*scenes(2, name), *scenes(1, "test", 3)])
    with pytest.raises(DataError, match="has no 'train' split"):
        module(source).setup()
    images = {"image_root": source / f"{name}2017"} if kind == "COCO" else {}
    assert numbers(whole(module(source, splits={"train": "trainval"}, **images))) == [0, 1]
    with pytest.raises(DataError, match="has no 'val' split"):
        module(None, val=source, splits={"val": "val"}).setup()


def test_a_folder_called_trainval_may_hold_both_splits():
    files = objects.coco([*scenes(2), *scenes(1, "val", 3)])
    source = written({path.replace("annotations", "annotations_trainval2017"): each for path, each in files.items()})
    assert numbers(whole(module(source, val=source), "val")) == [3]


def test_a_path_does_not_match_the_end_of_a_folders_name():
    stored = coco_json(scenes(1))
    stored["images"][0]["file_name"] = "val/000.png"
    source = written({"pictures/trainval/000.png": Scene(0).file, "all.json": json.dumps(stored)})
    with pytest.raises(DataError, match="lacks"):
        module(source / "all.json", image_root=source / "pictures").setup()


def test_roboflows_copies_of_a_picture_stay_on_one_side():
    stems = {f"{number:03}_png.rf.{copy:020}": Scene(3 * number + copy) for number in range(6) for copy in range(3)}
    files = {f"{stem}.png": scene.file for stem, scene in stems.items()}
    source = written(files | {f"{stem}.txt": objects.yolo_text(scene) for stem, scene in stems.items()})
    data = module(source, val_fraction=0.5)
    assert set(numbers(whole(data))).isdisjoint(numbers(whole(data, "val")))


def test_bare_numbers_beside_names_are_no_further_classes():
    bare = write("YOLO", scenes(2), "bare")
    (bare / "data.yaml").unlink()
    data = module([bare, write("YOLO", scenes(2))])
    assert data.classes == list(CLASSES) and whole(data)["labels"].values.tolist() == [0, 1, 0, 2] * 2


def test_yolos_lists_may_have_a_folder_of_their_own_and_comments():
    files = objects.yolo(scenes(2)) | {"lists/a.txt": "# the second\n../images/train/001.png"}
    assert numbers(whole(module(written(files | {"data.yaml": "train: lists/a.txt\nnc: 3"})))) == [1]


def test_yolos_names_stay_as_written():
    files = objects.yolo(scenes(1)) | {"data.yaml": "train: images/train\nnames: [no, on, 010]"}
    assert module(written(files)).classes == ["no", "on", "010"]


def test_a_pose_is_not_taken_for_a_polygon():
    source = written({"a.png": Scene(0).file, "a.txt": "0 .25 .33 .3 .33 .2 .2 2 .3 .4 1"})
    with pytest.raises(DataError, match=r"kpt_shape: \[2, 3\]"):
        module(source).setup()


def with_points(names, root="set"):
    stored = coco_json(scenes(1))
    stored["categories"] = [each | {"keypoints": names} for each in stored["categories"]]
    return with_json(stored, root)


@pytest.mark.parametrize("more", [["lhip", "rhip"], ["FL_paw", "FR_paw"], ["left_hip", "rigth_hip"]])
def test_keypoints_that_may_have_a_side_and_find_no_partner_are_not_mirrored(more):
    with pytest.raises(ConfigError, match="Set mirrored_keypoints"):
        module(with_points([*objects.POINTS, *more]), targets=["keypoints"], mirror=True).setup()


def test_splits_must_agree_on_the_order_of_keypoints():
    with pytest.raises(DataError, match="Store them in one order"):
        module(with_points(objects.POINTS), val=with_points(objects.POINTS[::-1], "b"), targets=["keypoints"]).setup()


@pytest.mark.parametrize("status", [404, 403])
@pytest.mark.sampled(2)
def test_coco_needs_no_index_pages(status):
    with servers.python(write("COCO", scenes(2)), None) as address, servers.Proxy(address) as proxy:
        proxy.fault = lambda path: status if path.endswith("/") else None
        for images in (None, f"{proxy.url}/train2017"):
            batch = whole(module(f"{proxy.url}/annotations/instances_train2017.json", image_root=images))
            assert [int(image[0, 0, 0]) for image in batch["image"]] == [0, 1]
            assert batch["boxes"][1][0].tolist() == [5, 6, 21, 30]


def test_stored_numbers_are_recovered_after_classes_has_changed_them():
    files = {"images/0.png": Scene(0).file, "labels/0.txt": "0 0.5 0.5 0.2 0.2\n", "classes.txt": "cat\ndog\n"}
    data = module(written(files), classes=["dog", "cat"])
    assert data.category_ids == [1, 0] and data.batch("train", [0])["labels"].values.tolist() == [1]


@pytest.mark.parametrize(("name", "text"), [("000.xml", objects.voc_xml), ("000.txt", objects.yolo_text)])
def test_label_files_without_images_are_named(name, text):
    root = written({"images/000.png": Scene(0).file, f"labels/{name}": text(scenes(1)[0])})
    with pytest.raises(DataError, match=f"label files, such as {name}, but no images"):
        module(root / "labels").setup()


def test_inspect_names_vocs_files_without_images(capsys):
    assert main(["inspect", str(written({"annotations/000.xml": objects.voc_xml(scenes(1)[0])}))]) != 0
    assert "such as annotations/000.xml, but no images" in capsys.readouterr().err


def test_a_csv_file_gives_images_to_predict_on_and_no_boxes():
    root = written({"000.png": Scene(0).file, "boxes.csv": "filename,xmin,ymin,xmax,ymax\n000.png,4,6,20,30"})
    with pytest.raises(DataError, match="Boxes are not read from a table"):
        module(root / "boxes.csv", image_root=root).setup()
    assert whole(DetectionDataModule(predict=root / "boxes.csv"), "predict")["name"] == ["000.png"]


@pytest.mark.slow
def test_the_example_keeps_the_boxes_above_its_threshold():
    model = Detector("test_resnet", pretrained=False, threshold=0).eval()
    model.centres = torch.nn.Conv2d(model.width, 1, 1)
    images = torch.rand(1, 3, 128, 128)
    scores = model.detect(images)[0]["scores"]
    model.threshold = scores[2].item()
    assert torch.equal(model.detect(images)[0]["scores"], scores[:2])
