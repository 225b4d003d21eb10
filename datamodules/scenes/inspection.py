"""`feedline inspect` for scenes."""

import re
from typing import Any

import numpy as np

from feedline.datamodules.scenes.datamodule import SceneDataModule, ScenePairDataModule
from feedline.datamodules.scenes.objects import COLOUR, POSITION, SIZE, Configurations, Scenes
from feedline.datamodules.scenes.packing import open_scene_file
from feedline.datamodules.scenes.rows import split_lines
from feedline.inspection import Report, Source, preview_of, spread
from feedline.previews.sheets import MOST_SHOWN

DESCRIPTION = "object scenes (sectioned text, a JSON export or a configuration list)"

_START = re.compile(r"^targets\n+([-\d]\S*[ \t]|refs$)|^-?\d+\n+(\S+[ \t]+){9}\S+$|\A\s*\{", re.I | re.M)
_MOST_CLASSES = 100


def recognises(source: Source) -> bool:
    return source.entry.suffix != ".jsonl" and _START.search("\n".join(split_lines(source.start))) is not None


def inspect(source: Source) -> Report:
    """Reads the whole file whatever `--sample` says, since training needs the same pack."""
    content = open_scene_file(source.entry.path, None)
    data: SceneDataModule | ScenePairDataModule
    if isinstance(content, Configurations):
        data = ScenePairDataModule(train=source.path)
        facts, arguments, model = _describe_pairs(content, data), {}, {}
    else:
        facts, arguments, model = _describe_examples(content)
        data = SceneDataModule(train=source.path, **arguments)
    return Report(
        facts=facts,
        datamodule=type(data),
        arguments=source.splits(type(data), batch_size=128, **arguments),
        preview=preview_of(data, MOST_SHOWN),
        model="relations.RelationNetwork",
        model_arguments=model,
    )


def _describe_pairs(content: Configurations, data: ScenePairDataModule) -> dict[str, Any]:
    pairs = data.opened_datasets()[0].pairs
    facts = {
        "scenes": f"{len(content.ids):,} in {len(pairs.ids):,} ids",
        "objects in a scene": spread(content.counts),
        "pairs": f"{pairs.same:,} same and {pairs.different:,} different",
    }
    return facts | _ranges(content.objects)


def _describe_examples(scenes: Scenes) -> tuple[dict[str, Any], ...]:
    labels, examples = scenes.labels, scenes.examples or 0
    side = None
    if len(labels) != examples:
        side = "refs" if len(labels) == len(scenes.refs) else "targets"
    values = np.unique(labels)
    classes = bool(len(values)) and (values % 1 == 0).all() and values[0] >= 0 and values[-1] < _MOST_CLASSES
    facts = {"examples": f"{examples:,}"}
    for name, owners in (("targets", scenes.t_batch), ("refs", scenes.r_batch)):
        facts[name] = f"{len(owners):,} objects; {spread(np.bincount(owners, minlength=max(examples, 1)))}"
    facts["labels"] = f"one for each {f'object of {side}' if side else 'example'}, {_span(labels)}"
    arguments: dict[str, Any] = {"task": "object", "labelled_side": side} if side else {"task": "scene"}
    arguments["label_type"] = "long" if classes else "float"
    model = {"outputs": max(int(values[-1]) + 1, 2) if classes else 1, "labelled_side": side}
    return facts | _ranges(np.vstack([scenes.targets, scenes.refs])), arguments, model


def _ranges(objects: np.ndarray) -> dict[str, str]:
    columns: dict[str, Any] = {"sizes": SIZE, "stored colours": COLOUR, "positions": POSITION}
    return {name: _span(objects[:, column]) for name, column in columns.items()}


def _span(values: np.ndarray) -> str:
    return f"{values.min():.3g} to {values.max():.3g}" if values.size else "none"
