"""Pictures of coloured rectangles, with their annotations in every format. A sample's pixels tell its objects."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.pictures import encoded, table_bytes, tar_bytes, write_files, zip_bytes

CLASSES = ("cat", "dog", "hen")
IDS = (2, 5, 9)
POINTS = ("top", "left_foot", "right_foot")


class Scene(NamedTuple):
    """Class n fills channel n. The third image of every three shows nothing."""

    number: int
    split: str = "train"
    classes: tuple[str, ...] = CLASSES

    @property
    def size(self):
        return 40, 64 - 8 * (self.number % 2)

    @property
    def objects(self):
        """Each one's class, and its left, top, right and bottom."""
        shift = self.number % 5
        found = [(0, (4 + shift, 6, 20 + shift, 30)), (1 + self.number % 2, (32, 10 + shift, 50, 36))]
        return [] if self.number % 3 == 2 else found

    @property
    def file(self):
        pixels = np.zeros((*self.size, 3), np.uint8)
        pixels[0, 0] = self.number
        for label, (left, top, right, bottom) in self.objects:
            pixels[top:bottom, left:right, label] = 255
        return encoded(pixels)

    @property
    def name(self):
        return f"{self.number:03}"


def scenes(count=15, split="train", first=0, **options):
    return [Scene(number, split, **options) for number in range(first, first + count)]


def outline(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def pose(left, top, right, bottom):
    """Of someone who is seen from behind."""
    return [(left + right) / 2, top + 3, 2, left + 3, bottom - 3, 2, right - 3, bottom - 3, 1]


def coco_json(own, ids=IDS):
    images = [{"id": 100 + s.number, "file_name": f"{s.name}.png", "lang": f"l{s.number}"} for s in own]
    images = [each | {"height": s.size[0], "width": s.size[1]} for each, s in zip(images, own, strict=True)]
    annotations = [
        {"id": 1000 + 10 * s.number + n, "image_id": 100 + s.number, "category_id": ids[label], "iscrowd": 0}
        | {"bbox": _xywh(*box), "segmentation": [outline(*box)], "keypoints": pose(*box)}
        for s in own
        for n, (label, box) in enumerate(s.objects)
    ]
    shape = {"keypoints": POINTS, "skeleton": [[1, 2], [1, 3]]}
    categories = [{"id": each, "name": name, **shape} for each, name in zip(ids, own[0].classes, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories[::-1]}


def voc_xml(scene):
    lines = ["<annotation>", "<size><height>{}</height><width>{}</width></size>".format(*scene.size)]
    for label, (left, top, right, bottom) in scene.objects:
        corners = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
        lines.append(f"<object>{part}<name>{scene.classes[label]}</name><bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])


def yolo_text(scene, kind="boxes"):
    rows, (height, width) = [], scene.size
    for label, box in scene.objects:
        left, top, across, down = _xywh(*box)
        values = np.divide([left + across / 2, top + down / 2, across, down], [width, height] * 2).tolist()
        if kind == "masks":
            values = np.divide(outline(*box), [width, height] * 4).tolist()
        if kind == "keypoints":
            values += np.divide(pose(*box), [width, height, 1] * 3).tolist()
        rows.append(" ".join(map(str, [label, *values])))
    return "\n".join(rows)


def _xywh(left, top, right, bottom):
    return [left, top, right - left, bottom - top]


def _by_split(own):
    return {split: [s for s in own if s.split == split] for split in dict.fromkeys(s.split for s in own)}


def coco(own):
    files = {f"{s.split}2017/{s.name}.png": s.file for s in own}
    for split, part in _by_split(own).items():
        files[f"annotations/instances_{split}2017.json"] = json.dumps(coco_json(part))
        files[f"annotations/captions_{split}2017.json"] = json.dumps(coco_json(part) | {"annotations": []})
    return files


def roboflow(own):
    files = {f"{s.split}/{s.name}.png": s.file for s in own}
    for split, part in _by_split(own).items():
        stored = coco_json(part)
        children = [each | {"supercategory": "cat"} for each in stored["categories"]]
        stored["categories"] = [{"id": 0, "name": "cat", "supercategory": "none"}, *children]
        files[f"{split}/_annotations.coco.json"] = json.dumps(stored)
    return files


def yolo(own, kind="boxes", more=""):
    files = {f"images/{s.split}/{s.name}.png": s.file for s in own}
    files |= {f"labels/{s.split}/{s.name}.txt": yolo_text(s, kind) for s in own if s.objects or s.number % 2}
    splits = "".join(f"{split}: images/{split}\n" for split in _by_split(own))
    return files | {"data.yaml": f"path: ../elsewhere\n{splits}names: {dict(enumerate(own[0].classes))}\n{more}"}


def roboflow_yolo(own):
    files = {f"{s.split}/images/{s.name}.png": s.file for s in own}
    files |= {f"{s.split}/labels/{s.name}.txt": yolo_text(s) for s in own}
    splits = "".join(f"{split}: ../{split}/images\n" for split in _by_split(own))
    return files | {"data.yaml": f"{splits}nc: 3\nnames: {list(own[0].classes)}"}


def listed_yolo(own):
    files = {f"images/{s.name}.png": s.file for s in own} | {f"labels/{s.name}.txt": yolo_text(s) for s in own}
    for split, part in _by_split(own).items():
        files[f"{split}.txt"] = "".join(f"./images/{s.name}.png\n" for s in part)
    splits = "".join(f"{split}: [{split}.txt]\n" for split in _by_split(own))
    return files | {"set.yml": f"{splits}names: {list(own[0].classes)}"}


def darknet(own):
    files = {f"{s.split}/{s.name}.png": s.file for s in own} | {f"{s.split}/{s.name}.txt": yolo_text(s) for s in own}
    return files | {"classes.txt": "\n".join(own[0].classes)}


def voc(own):
    files = {f"JPEGImages/{s.name}.png": s.file for s in own} | {f"Annotations/{s.name}.xml": voc_xml(s) for s in own}
    files |= {f"SegmentationClass/{s.name}.png": s.file for s in own}
    for split, part in _by_split(own).items():
        files[f"ImageSets/Main/{split}.txt"] = "".join(f"{s.name}\n" for s in part)
        files[f"ImageSets/Main/cat_{split}.txt"] = "".join(f"{s.name} -1\n" for s in part)
    return files


def voc_beside(own):
    return {f"{s.split}/{s.name}.png": s.file for s in own} | {f"{s.split}/{s.name}.xml": voc_xml(s) for s in own}


def parquet(own, boxes=_xywh, **more):
    files = {}
    for split, part in _by_split(own).items():
        objects = [
            {"bbox": [boxes(*box) for _, box in s.objects], "category": [label for label, _ in s.objects]} for s in part
        ]
        columns = {"image": [{"bytes": s.file, "path": f"{s.name}.png"} for s in part], "objects": objects}
        columns |= {"lang": [f"l{s.number}" for s in part]} | {key: list(map(of, part)) for key, of in more.items()}
        noted = {"feature": {"category": {"names": own[0].classes, "_type": "ClassLabel"}}, "_type": "Sequence"}
        files[f"data/{split}-00000-of-00001.parquet"] = table_bytes(columns, features={"objects": noted})
    return files


def json_lines(own):
    files = {f"{s.split}/{s.name}.png": s.file for s in own}
    for split, part in _by_split(own).items():
        objects = [[{"bbox": _xywh(*box), "label": s.classes[label]} for label, box in s.objects] for s in part]
        rows = [
            {"file_name": f"{s.name}.png", "objects": each, "lang": f"l{s.number}"}
            for s, each in zip(part, objects, strict=True)
        ]
        files[f"{split}/metadata.jsonl"] = "\n".join(map(json.dumps, rows))
    return files


def _packed(name, pack, members):
    return lambda own: {name: pack({f"set/{path}": content for path, content in members(own).items()})}


FORMATS = {
    "COCO": coco,
    "YOLO": yolo,
    "VOC": voc,
    "Parquet": parquet,
    "Roboflow's COCO": roboflow,
    "Roboflow's YOLO": roboflow_yolo,
    "YOLO's lists": listed_yolo,
    "Darknet": darknet,
    "XML beside images": voc_beside,
    "JSON Lines": json_lines,
    "zipped COCO": _packed("set.zip", zip_bytes, coco),
    "zipped VOC": _packed("set.zip", zip_bytes, voc),
    "YOLO in a tar": _packed("set.tar", tar_bytes, yolo),
}


def write(kind, own, root="set"):
    """The source to give."""
    files = FORMATS[kind](own)
    root = write_files(Path(root).absolute(), files)
    return root / next(iter(files)) if next(iter(files)).startswith("set.") else root


def whole(data, split="train", **options):
    return data.batch(split, range(len(data.dataset(split))), **options)


def numbers(batch):
    return [int(name.rpartition("/")[2][:3]) for name in batch["name"]]
