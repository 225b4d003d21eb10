"""`feedline inspect` for scenes."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs.text import decode_text
from feedline.datamodules.scenes.datamodule import SceneDataModule, ScenePairDataModule
from feedline.datamodules.scenes.objects import COLOUR, POSITION, SIZE, Configurations, Scenes
from feedline.datamodules.scenes.packing import open_scene_file
from feedline.datamodules.scenes.rows import split_lines
from feedline.inspection import Report, spread
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage.entries import Entry
from feedline.util.indices import evenly_spaced

DESCRIPTION = "object scenes (sectioned text, a JSON export or a configuration list)"

_START = re.compile(r"^targets\n+([-\d]\S*[ \t]|refs$)|^-?\d+\n+(\S+[ \t]+){9}\S+$|\A\s*\{", re.I | re.M)
_START_BYTES = 8192
_MOST_CLASSES = 100


def recognises(source: Entry) -> bool:
    start = (
        decode_text(source.start(_START_BYTES), errors="replace")
        if source.is_file and source.suffix != ".jsonl"
        else ""
    )
    return _START.search("\n".join(split_lines(start))) is not None


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """Reads the whole file whatever `most_records` says, since training needs the same pack."""
    content = open_scene_file(path, None)
    data: SceneDataModule | ScenePairDataModule
    if isinstance(content, Configurations):
        data = ScenePairDataModule(train=path)
        facts, arguments, model = _describe_pairs(content, data)
    else:
        facts, arguments, model = _describe_examples(content)
        data = SceneDataModule(train=path, **arguments)
    return Report(
        facts=facts,
        damaged=[],
        datamodule=type(data),
        arguments={"train": str(path), "batch_size": 128, **arguments},
        preview=data.preview(data.batch("train", evenly_spaced(len(data.dataset("train")), MOST_SHOWN))),
        model={"class_path": "feedline.examples.relations.RelationNetwork", "init_args": model},
    )


def _describe_pairs(content: Configurations, data: ScenePairDataModule) -> tuple[dict[str, Any], ...]:
    pairs = data.opened_datasets()[0].pairs
    facts = {
        "scenes": f"{len(content.ids):,} in {len(pairs.ids):,} ids",
        "objects in a scene": spread(content.counts),
        "pairs": f"{pairs.same:,} same and {pairs.different:,} different",
    }
    held_out = {"val_fraction": max(0.1, round(2 / len(pairs.ids), 3))} if len(pairs.ids) >= 4 else {}
    return facts | _ranges(content.objects), held_out, {}


def _describe_examples(scenes: Scenes) -> tuple[dict[str, Any], ...]:
    labels, examples = scenes.labels, scenes.examples or 0
    side = None if len(labels) == examples else "refs" if len(labels) == len(scenes.refs) else "targets"
    values = np.unique(labels)
    classes = bool(len(values)) and (values % 1 == 0).all() and values[0] >= 0 and values[-1] < _MOST_CLASSES
    facts = {"examples": f"{examples:,}"}
    for name, owners in (("targets", scenes.t_batch), ("refs", scenes.r_batch)):
        facts[name] = f"{len(owners):,} objects; {spread(np.bincount(owners, minlength=max(examples, 1)))}"
    facts["labels"] = f"one for each {f'object of {side}' if side else 'example'}, {_span(labels)}"
    arguments: dict[str, Any] = {"task": "object", "labelled_side": side} if side else {"task": "scene"}
    arguments |= {"label_type": "long" if classes else "float"} | ({"val_fraction": 0.1} if examples >= 20 else {})
    model = {"outputs": max(int(values[-1]) + 1, 2) if classes else 1, "labelled_side": side}
    return facts | _ranges(np.vstack([scenes.targets, scenes.refs])), arguments, model


def _ranges(objects: np.ndarray) -> dict[str, str]:
    columns: dict[str, Any] = {"sizes": SIZE, "stored colours": COLOUR, "positions": POSITION}
    return {name: _span(objects[:, column]) for name, column in columns.items()}


def _span(values: np.ndarray) -> str:
    return f"{values.min():.3g} to {values.max():.3g}" if values.size else "none"
