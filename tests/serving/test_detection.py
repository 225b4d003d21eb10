"""Detection's processor, and the way back onto the stored image."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline import ConfigError, DataError
from feedline.datamodules import DetectionDataModule
from support import objects
from support.raw_samples import ANNOTATED
from support.serving import assert_same_bits, check_processor

SCENES = objects.scenes(3)


def module(**options):
    return DetectionDataModule(train=objects.write("COCO", SCENES), batch_size=2, num_workers=0, **options)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", [{"size": (50, 37), "mean": "compute", "std": "compute"}, {}, {"dtype": "uint8"}])
def test_an_image_gives_evaluations_batch_where_the_data_is_gone(options):
    own = {"eval_augment": v2.ColorJitter(0.5, 0.5)}
    samples = {0: SCENES[0].file, 1: np.array(Image.open(io.BytesIO(SCENES[1].file)))}
    keys = ["image", "image_size", "stored_size"]
    processor = check_processor(module(**options, **own), samples, keys=keys, gone=["set"], ignored=ANNOTATED, **own)
    assert processor.to_dict()["settings"]["category_ids"] == list(objects.IDS)


def test_given_boxes_move_as_stored_ones_do():
    data = module(size=48)
    labels, boxes = zip(*SCENES[1].objects, strict=True)
    sample = {"image": SCENES[1].file, "boxes": boxes, "labels": [objects.CLASSES[each] for each in labels]}
    batch, expected = data.processor()(sample), data.batch("train", [1])
    for key in ("image", "boxes", "labels", "crowd"):
        assert_same_bits(batch[key], expected[key], key)


@pytest.mark.parametrize("options", [{"size": (150, 200)}, {}, {"eval_augment": v2.Resize((80, 96))}])
def test_restoring_a_batchs_own_objects_gives_the_annotations(options):
    if "eval_augment" in options and not hasattr(tv_tensors, "KeyPoints"):
        pytest.skip("this torchvision moves no keypoints")
    data = module(targets=["masks", "keypoints"], **options)
    batch, processor = objects.whole(data), data.processor()
    restored = {key: processor.restore(key, batch[key], batch) for key in processor.restorable}
    for row, scene in enumerate(SCENES):
        boxes = [box for _, box in scene.objects]
        masks = torch.zeros(len(boxes), *scene.size, dtype=torch.bool)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = True
        assert restored["labels"][row] == [objects.CLASSES[label] for label, _ in scene.objects]
        torch.testing.assert_close(restored["boxes"][row], torch.tensor(boxes).float().view(-1, 4))
        poses = torch.tensor([objects.pose(*box) for box in boxes]).view(-1, 3, 3)
        drift = 0.5 if "eval_augment" in options else 1e-4  # torchvision scales about the first pixel's centre
        torch.testing.assert_close(restored["keypoints"][row], poses, atol=drift, rtol=0)
        assert restored["masks"][row].shape == masks.shape
        assert (restored["masks"][row] != masks).sum() <= (20 * len(boxes) if "eval_augment" in options else 0)


def test_boxes_end_at_the_stored_images_edges():
    processor = module(size=64).processor()
    batch = processor(np.zeros((100, 200, 3), np.uint8))  # which fills the frame's upper half
    (boxes,) = processor.restore("boxes", [torch.tensor([[-3, -1, 70, 48], [16, 8, 32, 33]])], batch)
    assert boxes.tolist() == [[0, 0, 200, 100], [50, 25, 100, 100]]


def test_masks_may_be_coarse_probabilities_and_boxes_half_precision():
    processor = module(size=64).processor()
    batch = processor(np.zeros((1000, 2000, 3), np.uint8))
    logits = torch.full((1, 1, 16, 16), -3.0)
    logits[..., :4, :8] = 0.2
    with pytest.raises(DataError, match="Expected probabilities"):
        processor.restore("masks", [logits], batch)
    (masks,) = processor.restore("masks", [logits.sigmoid()], batch)
    assert masks.shape == (1, 1000, 2000) and masks.sum() == masks[0, :500, :1000].sum() == 500_000
    (boxes,) = processor.restore("boxes", torch.tensor([[[1, 2, 63, 31]]], dtype=torch.bfloat16), batch)
    assert boxes.tolist() == [[31.25, 62.5, 1968.75, 968.75]]


@pytest.mark.parametrize("own", [{"eval_augment": v2.RandomHorizontalFlip()}, {"eval_augment": v2.CenterCrop(30)}])
def test_boxes_that_own_code_has_moved_are_not_misplaced(own):
    processor = module(**own).processor()
    with pytest.raises(ConfigError, match="moves the objects"):
        processor.restore("boxes", [torch.ones(1, 4)], processor(SCENES[0].file))
    with pytest.raises(ConfigError, match="moves the objects"):
        module(**own).restore_boxes([torch.ones(1, 4)], processor(SCENES[0].file))


def test_the_module_restores_boxes_beside_own_code_that_moves_none():
    data = module(size=64, eval_augment=v2.RandomInvert(1))
    batch = data.processor()(np.zeros((100, 200, 3), np.uint8))
    assert data.restore_boxes([torch.tensor([[16, 8, 32, 32]])], batch)[0].tolist() == [[50, 25, 100, 100]]


def test_bad_input_is_told_what_was_expected():
    processor = module(size=32).processor()
    batch = processor(SCENES[0].file)
    for key, values, given, message in [
        ("boxes", [torch.ones(2, 4)], None, "The batch lacks 'image_size', 'stored_size'"),
        ("boxes", torch.ones(2, 4), batch, "2 entries, and the batch 1 image"),
        ("boxes", [torch.ones(2, 5)], batch, r"is \[2, 5\]. Expected \[N, 4\]"),
        ("masks", [torch.full((1, 8, 8), torch.nan)], batch, "hold NaN"),
        ("labels", [torch.tensor([3])], batch, "from 0 to 2"),
    ]:
        with pytest.raises(DataError, match=message):
            processor.restore(key, values, given)
    with pytest.raises(DataError, match=r"the labels is \[\]. Expected \[1\]"):
        processor({"image": SCENES[0].file, "boxes": [[1, 1, 4, 4]], "labels": 2})
    with pytest.raises(DataError, match="Expected uint8 or uint16"):
        processor(torch.rand(3, 8, 8))
