"""A model that returns the true objects gets a perfect score from pycocotools."""

import json
from pathlib import Path

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from feedline import ConfigError
from feedline.datamodules import DetectionDataModule
from support import objects
from support.pictures import write_files
from support.predictions import column, predict

SCENES = objects.scenes(6, "val")
FILE = "set/annotations/instances_val2017.json"


def module(**options):
    write_files(Path("set"), objects.coco(SCENES))
    return DetectionDataModule(
        **{"val": FILE, "predict": FILE, "size": 200, "batch_size": 4, "num_workers": 0} | options
    )


def truth(batch):
    found = {key: batch[key] for key in ("boxes", "labels", "masks", "keypoints") if key in batch}
    return found | {"scores": [torch.ones(len(each)) for each in batch["boxes"]]}


def average_precision(annotations, kind):
    stored = COCO(annotations)
    for each in stored.anns.values():
        each.setdefault("area", each["bbox"][2] * each["bbox"][3])
    scoring = COCOeval(stored, stored.loadRes("results.json"), kind)
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


def test_results_score_perfectly():
    results = predict(truth, module(targets=["boxes", "masks", "keypoints"]), "results.json")
    assert average_precision(FILE, "bbox") == average_precision(FILE, "segm") == pytest.approx(1)
    annotations = json.loads(Path(FILE).read_text())["annotations"]
    for result, annotation in zip(results, annotations, strict=True):
        assert (result["image_id"], result["category_id"]) == (annotation["image_id"], annotation["category_id"])
        assert result["bbox"] == pytest.approx(annotation["bbox"], abs=1e-3)
        assert result["keypoints"] == pytest.approx(annotation["keypoints"], abs=1e-3)


def test_people_in_real_photographs_score_as_their_annotations(real_data):
    """The masks have been through half their size, and lose some of their outlines."""

    def marked_first(batch):
        """A person with no keypoint marked is no target of that score, and so a false guess."""
        return truth(batch) | {"scores": [each[:, :, 2].amax(1) / 2 for each in batch["keypoints"]]}

    file = str(real_data / "targets/coco/test_coco.json")
    data = DetectionDataModule(val=file, predict=file, targets=["boxes", "masks", "keypoints"], size=320, num_workers=0)
    predict(marked_first, data, "results.json")
    assert average_precision(file, "bbox") == pytest.approx(1)
    assert average_precision(file, "keypoints") == pytest.approx(1)
    assert average_precision(file, "segm") > 0.75


def test_a_table_has_a_row_for_images_without_objects_too():
    rows = predict(truth, module(), "out.parquet")
    assert column(rows, "labels") == [[each.classes[label] for label, _ in each.objects] for each in SCENES]
    assert rows[0]["boxes"] == [pytest.approx(box, abs=1e-3) for _, box in SCENES[0].objects]


def test_what_results_cannot_hold_is_refused():
    with pytest.raises(ConfigError, match="need scores"):
        predict(lambda batch: {key: batch[key] for key in ("boxes", "labels")}, module(), "results.json")
    with pytest.raises(ConfigError, match="one set"):
        predict(truth, module(predict={"a": FILE, "b": FILE}), "results.json")


@pytest.mark.parametrize("path", ["results.json", "out.csv"])
def test_each_box_needs_one_score(path):
    def unfiltered_scores(batch):
        return truth(batch) | {"scores": [torch.linspace(0, 1, 9) for _ in batch["boxes"]]}

    with pytest.raises(ConfigError, match=r"\d+ 'boxes' and 9 'scores'"):
        predict(unfiltered_scores, module(), path)
    assert not Path(path).exists()
