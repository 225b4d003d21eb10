"""Other people's annotations, beside pycocotools, torchvision and a pretrained DETR."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from torchmetrics.detection import MeanAveragePrecision
from torchvision import datasets
from torchvision.ops import box_convert

from feedline.datamodules import DetectionDataModule
from support.objects import whole

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools


def test_coco_equals_torchvisions_dataset(real_data):
    folder, keys = real_data / "targets/coco", ("boxes", "masks", "keypoints")
    plain = datasets.CocoDetection(folder, folder / "test_coco.json")
    theirs = datasets.wrap_dataset_for_transforms_v2(plain, target_keys=["boxes", "masks", "image_id"])
    expected = {target["image_id"]: (image, target) for image, target in theirs}
    batch = whole(DetectionDataModule(train=folder, targets=keys, dtype="uint8"))
    assert len(batch["index"]) == len(expected) == 4
    for row, image_id in enumerate(batch["image_id"].tolist()):
        image, target = expected[image_id]
        np.testing.assert_array_equal(batch["image"][row].permute(1, 2, 0), image)
        np.testing.assert_allclose(batch["boxes"][row], target["boxes"], atol=1e-4)
        np.testing.assert_array_equal(batch["masks"][row][:, : image.height, : image.width], target["masks"])
        keypoints = [each["keypoints"] for each in plain.coco.imgToAnns[image_id]]
        np.testing.assert_array_equal(batch["keypoints"][row].flatten(1), keypoints)


def test_voc_equals_torchvisions_dataset(real_data):
    Path("VOCdevkit").mkdir()
    Path("VOCdevkit/VOC2012").symlink_to(real_data / "targets/voc")
    data = DetectionDataModule(train="VOCdevkit", val="VOCdevkit")
    for split in ("train", "val"):
        batch = whole(data, split)
        for row, (_, target) in enumerate(datasets.VOCDetection(".", image_set=split)):
            stored = target["annotation"]["object"]
            corners = [[int(each["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax")] for each in stored]
            np.testing.assert_array_equal(batch["boxes"][row], np.subtract(corners, [1, 1, 0, 0]))
            assert [data.classes[label] for label in batch["labels"][row]] == [each["name"] for each in stored]


def test_yolo_equals_torchvisions_boxes_and_pycocotools_masks(real_data):
    source = real_data / "targets/yolo"
    shutil.copytree(source / "images", "set/images")
    shutil.copytree(source / "polygons", "set/labels")
    boxes, polygons = whole(DetectionDataModule(train=source)), whole(DetectionDataModule(train="set", targets="masks"))
    for row, (height, width) in enumerate(boxes["image_size"].tolist()):
        name = f"train2017/{Path(boxes['name'][row]).stem}.txt"
        stored = np.loadtxt(source / "labels" / name, ndmin=2)
        corners = box_convert(torch.tensor(stored[:, 1:] * ([width, height] * 2)), "cxcywh", "xyxy")
        np.testing.assert_allclose(boxes["boxes"][row], corners, atol=1e-3)
        np.testing.assert_array_equal(boxes["labels"][row], stored[:, 0])
        lines = (source / "polygons" / name).read_text().splitlines()
        for line, mask in zip(lines, polygons["masks"][row], strict=True):
            outline = np.array(line.split()[1:], float).reshape(-1, 2) * (width, height)
            (runs,) = coco_masks.frPyObjects([outline.ravel().tolist()], height, width)
            np.testing.assert_array_equal(mask[:height, :width], coco_masks.decode(runs))


@pytest.mark.slow
def test_detr_scores_the_same_through_its_own_processor(real_data):
    from transformers import AutoImageProcessor, DetrForObjectDetection

    name, source = "facebook/detr-resnet-50", real_data / "targets/yolo"
    model = DetrForObjectDetection.from_pretrained(name).eval()
    processor = AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 800, "longest_edge": 800})
    data = DetectionDataModule(val=source, size=800, mean="imagenet", std="imagenet")
    stored = DetectionDataModule(val=source)
    ids = [each for each in range(1, 91) if each not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]  # COCO's
    labels = torch.full([91], -1)
    labels[ids] = torch.arange(len(data.classes))

    def found(size, **inputs):
        with torch.no_grad():
            (result,) = processor.post_process_object_detection(model(**inputs), 0.0, size)
        return result | {"labels": labels[result["labels"]]}

    ours, theirs = MeanAveragePrecision(), MeanAveragePrecision()
    for index in range(len(data.dataset("val"))):
        batch, true = data.batch("val", [index]), stored.targets(stored.batch("val", [index]), "torchmetrics")
        result = found(batch["image_size"], pixel_values=batch["image"], pixel_mask=data.pixel_mask(batch))
        ours.update([result | {"boxes": data.restore_boxes([result["boxes"]], batch)[0]}], true)
        image = Image.open(source / batch["name"][0]).convert("RGB")
        theirs.update([found(batch["stored_size"], **processor(image, return_tensors="pt"))], true)
    scores = ours.compute()["map"], theirs.compute()["map"]
    print(f"mAP: {scores[0]:.4f} through Feedline, and {scores[1]:.4f} through the processor")
    assert scores[0] > 0.3 and abs(scores[0] - scores[1]) < 0.02

    loss = model(batch["image"], data.pixel_mask(batch), labels=data.targets(batch, "transformers")).loss_dict
    assert loss["loss_bbox"] < 0.2
