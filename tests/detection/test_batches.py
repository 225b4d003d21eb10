"""Objects stay on their pixels, whatever moves those."""

import os

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.models.detection import keypointrcnn_resnet50_fpn, maskrcnn_resnet50_fpn
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from feedline import ConfigError, WholeSample
from feedline.datamodules import DetectionDataModule
from support.objects import scenes, whole, write

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
import albumentations as A

EVERYTHING = ("boxes", "masks", "keypoints")


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    source = write("COCO", scenes(9), tmp_path_factory.mktemp("objects"))
    defaults = {"train": source, "targets": EVERYTHING, "dtype": "uint8", "num_workers": 0}
    return lambda **options: DetectionDataModule(**defaults | options)


def compose(*transforms, **options):
    boxes = A.BboxParams("pascal_voc", label_fields=["labels"])
    return A.Compose(transforms, bbox_params=boxes, keypoint_params=A.KeypointParams("xy", **options))


def flipped_whole(sample):
    moved = v2.RandomVerticalFlip(1)({key: sample[key] for key in ("image", "boxes", "masks")})
    return sample | moved | {"keypoints": sample["keypoints"] * 0, "count": len(sample["boxes"])}


MOVES = {
    "jitter": lambda: {"size": (48, 56), "scale_jitter": (0.6, 3), "mirror": True},
    "own size": lambda: {"scale_jitter": (0.8, 2), "mirror": True},
    "v2": lambda: {
        "size": 64,
        "mirror": True,
        "augment": v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(26), v2.SanitizeBoundingBoxes()]),
    },
    "v2 in turn": lambda: {"augment": [v2.RandomVerticalFlip(), v2.Pad(5), v2.RandomIoUCrop(), lambda image: image]},
    "albumentations": lambda: {"augment": compose(A.HorizontalFlip(), A.RandomCrop(26, 26), A.Transpose())},
    "keeping all points": lambda: {"augment": compose(A.RandomCrop(26, 26), A.VerticalFlip(), remove_invisible=False)},
    "bare albumentations": lambda: {"size": 80, "augment": [A.HorizontalFlip(), A.RandomRotate90(), A.NoOp()]},
    "whole sample": lambda: {"size": 64, "augment": WholeSample(flipped_whole)},
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.sampled(4)
def test_objects_follow_their_pixels(module, move):
    data, seen, poses = module(**MOVES[move]()), 0, 0
    for number in range(6):
        batch = whole(data, augment=True, pass_number=number)
        for row, image in enumerate(batch["image"]):
            colours = image > 127
            boxes, labels, masks, keypoints = (batch[key][row] for key in ("boxes", "labels", "masks", "keypoints"))
            shown = (colours.any(1).sum(1) > 2) & (colours.any(2).sum(1) > 2)
            if move != "v2 in turn":  # whose crop drops the objects that have lost their centre
                assert set(shown.nonzero()[:, 0].tolist()) <= set(labels.tolist())
            for box, label, mask, points in zip(boxes, labels, masks, keypoints, strict=True):
                seen += 1
                assert (masks_to_boxes(mask[None])[0] + torch.tensor([0, 0, 1, 1]) - box).abs().max() <= 0.51
                if shown[label]:
                    assert (masks_to_boxes(colours[label, None]) - masks_to_boxes(mask[None])).abs().max() <= 1
                for x, y, visibility in points.tolist():
                    assert box[0] <= x <= box[2] and box[1] <= y <= box[3] if visibility else x == y == 0
                if points[:, 2].all():  # the left foot stays on the body's left
                    poses += 1
                    assert torch.linalg.det(points[1:, :2] - points[0, :2]) < 0
    assert seen > 30 and (poses or move == "whole sample")


def test_mirroring_exchanges_left_and_right(module):
    stored, batch = whole(module()), whole(module(mirror=True), augment=True)
    mirrored = 0
    for row, (_, width) in enumerate(batch["image_size"].tolist()):
        expected = stored["keypoints"][row]
        if not batch["image"][row].equal(stored["image"][row]):
            assert batch["image"][row].equal(stored["image"][row].flip(2))
            expected = expected[:, [0, 2, 1]] * torch.tensor([-1, 1, 1]) + torch.tensor([width, 0, 0])
            mirrored += len(expected)
        assert batch["keypoints"][row].equal(expected)
    assert mirrored


def test_size_fits_and_pads_as_torchvision_resizes(module):
    stored, data = whole(module()), module(size=96, dtype="float32", mean=[1, 2, 3], std=4)
    batch = whole(data)
    assert batch["image_size"][:2].tolist() == [[60, 96], [69, 96]] and batch["stored_size"][1].tolist() == [40, 56]
    for row, size in enumerate(batch["image_size"].tolist()):
        resized = v2.functional.pil_to_tensor(v2.Resize(size)(v2.functional.to_pil_image(stored["image"][row])))
        assert batch["image"][row, :, : size[0]].equal((resized - torch.tensor([1, 2, 3])[:, None, None]) / 4)
        assert not batch["image"][row, :, size[0] :].any() and data.pixel_mask(batch)[row].sum() == np.prod(size)
    masks = torch.nn.functional.interpolate(stored["masks"][0][None].byte(), (60, 96), mode="nearest-exact")[0]
    assert batch["masks"][0][:, :60].equal(masks.bool())


def test_ground_truth_through_the_geometry_and_back_scores_one(module):
    stored, data = whole(module()), module(size=(37, 50))
    batch, metric = whole(data), MeanAveragePrecision()
    restored = zip(data.restore_boxes(batch["boxes"], batch), batch["labels"], strict=True)
    found = [{"boxes": boxes, "labels": labels, "scores": torch.ones(len(boxes))} for boxes, labels in restored]
    metric.update(found, data.targets(stored, "torchmetrics"))
    assert metric.compute()["map"] == 1


def test_each_library_gets_its_own_style(module):
    batch = (data := module(size=64)).batch("train", [0, 2])
    batch["crowd"].values[0] = True
    vision, detr, metrics = (data.targets(batch, style) for style in ("torchvision", "transformers", "torchmetrics"))
    assert vision[0]["labels"].tolist() == [2] and vision[0]["boxes"].tolist() == [[32, 10, 50, 36]]
    assert detr[0]["class_labels"].tolist() == [1]
    assert detr[0]["boxes"][0].tolist() == pytest.approx([41 / 64, 23 / 40, 18 / 64, 26 / 40])
    assert metrics[0]["labels"].tolist() == [0, 1] and metrics[0]["iscrowd"].tolist() == [1, 0]
    assert vision[1]["boxes"].shape == (0, 4) and vision[1]["masks"].shape == (0, 64, 64)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "size"), [(maskrcnn_resnet50_fpn, None), (keypointrcnn_resnet50_fpn, 64)])
def test_torchvisions_detectors_train_on_targets(module, build, size):
    batch = (data := module(size=size, dtype="float32", std=255)).batch("train", [0, 1, 2])
    few = {"box_batch_size_per_image": 8, "min_size": 64, "max_size": 64}
    losses = build(weights_backbone=None, num_classes=4, num_keypoints=3, **few)(
        list(batch["image"]), data.targets(batch, "torchvision")
    )
    assert len(losses) == 5 and all(0 < loss < np.inf for loss in losses.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": ImageOps.mirror}, "moves pixels but gets the image alone"),
        ({"augment": v2.RandAugment()}, "takes no targets"),
        ({"augment": A.Compose([A.HorizontalFlip()])}, "Set bbox_params"),
        ({"augment": compose(A.OneOf([A.Rotate(border_mode=4)], p=0.01))}, "Set its border_mode"),
        ({"augment": A.RandomGridShuffle()}, "cuts objects into pieces"),
        ({"augment": v2.Pad(9), "size": 64}, "do not fit size"),
        ({"augment": WholeSample(lambda sample: sample | {"boxes": sample["boxes"][:1]})}, "Keep one row of each"),
        ({"transform": v2.RandomHorizontalFlip(), "size": 64}, "boxes"),
    ],
)
def test_what_would_leave_objects_behind_is_refused(module, options, message):
    if isinstance(options.get("augment"), v2.Pad) and not hasattr(tv_tensors, "KeyPoints"):
        pytest.skip("this torchvision moves no keypoints")
    with pytest.raises(ConfigError, match=message):
        whole(module(**options), augment=True)


def test_previews_draw_objects_and_predictions_alike(module):
    batch = (data := module(size=64, dtype="float32", mean="imagenet", std="imagenet")).batch("train", [0])

    def drawn(*keys):
        return data.preview(batch, [{key: batch[key][0] for key in ("boxes", "labels", *keys)}])["image"].pixels

    assert np.array_equal(data.preview(batch)["image"].pixels, drawn("masks", "keypoints"))
    assert not np.array_equal(drawn(), drawn("masks")) and not np.array_equal(drawn(), drawn("keypoints"))
    assert np.asarray(drawn())[:, 4 + 6 * 20, 4 + 6 * 12].tolist() == [255, 0, 0]


def test_a_flip_exchanges_left_and_right_within_a_small_crop(module):
    augment = compose(A.Crop(66, 266, 74, 274), A.HorizontalFlip(p=1))  # around the first left foot
    batch = module(size=640, augment=augment).batch("train", [0], augment=True)
    assert batch["keypoints"][0].tolist() == [[[0, 0, 0], [0, 0, 0], [4, 4, 2]]]
