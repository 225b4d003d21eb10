"""The DataModules for object scenes."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np

from feedline.collates import join_samples
from feedline.datamodule import DataModule
from feedline.datamodules.scenes.dataset import SceneDataset
from feedline.datamodules.scenes.examples import Examples, Labelling, checked_configurations, from_python
from feedline.datamodules.scenes.objects import WIDTH, Configurations
from feedline.datamodules.scenes.packing import open_scene_file
from feedline.datamodules.scenes.pairs import PairDataset, unit_scenes
from feedline.datamodules.scenes.preview import preview_scenes
from feedline.datamodules.scenes.processor import SceneProcessor
from feedline.datamodules.scenes.rendering import SPANS, Renderer
from feedline.errors import ConfigError, DataError
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.storage.network.urls import locate
from feedline.util.arguments import distinct_names, one_of

Arrays = tuple[Any, ...]
SceneSource = str | Arrays | os.PathLike | None
SceneSources = dict[str, str | Arrays | os.PathLike] | SceneSource
View = Literal["wide", "world", "fit"]


class SceneDataModule(DataModule):
    """Labelled examples of one or two scenes.

    A batch holds `index`, `targets` and `refs` (`Ragged` float32 [n, features], with empty refs for one-scene
    tasks) and `label` ([B], or `Ragged` [n] for objects).

    Args:
        train: A sectioned text file, a JSON export, or the arrays (targets, t_batch, refs, r_batch, labels).
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        task: Whether a label belongs to an example or to an object.
        label_type: Labels are int64 or float32.
        labelled_side: Whose objects the labels count, where both sides have as many.
        classes: What the labels 0, 1 and so on stand for.
        render: Add `target_image`, and `ref_image` if there are refs: float32 [B, 3, render, render] RGB on 0-1.
        view: What images show: -20 to 40, the world from 0 to 20, or each scene's bounding square.
    """

    batch_settings = (*DataModule.batch_settings, "task", "label_type", "labelled_side", "render", "view")
    fixed_settings = ("task", "label_type", "labelled_side")
    adjustable_settings = ("render", "view")
    processor_class = SceneProcessor

    def __init__(
        self,
        *,
        train: SceneSource = None,
        val: SceneSources = None,
        test: SceneSources = None,
        predict: SceneSources = None,
        task: Literal["scene", "object"] = "scene",
        label_type: Literal["long", "float"] = "long",
        labelled_side: Literal["targets", "refs"] | None = None,
        classes: Sequence[str] | None = None,
        render: int | None = None,
        view: View = "wide",
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.labelling = Labelling(
            one_of("task", task, ("scene", "object")),
            one_of("label_type", label_type, ("long", "float")),
            one_of("labelled_side", labelled_side, ("targets", "refs", None)),
        )
        if labelled_side and task == "scene":
            raise ConfigError("labelled_side is for labels of objects. Set task='object' too.")
        self._given_classes = distinct_names("classes", classes)
        if classes and label_type == "float":
            raise ConfigError("classes names whole-number labels, so it cannot be used with label_type='float'.")
        self.renderer = _renderer(render, view)

    @property
    def collate_fn(self) -> Callable[..., Any]:
        ragged = ("targets", "refs", "label") if self.labelling.task == "object" else ("targets", "refs")
        return partial(join_samples, ragged=ragged)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_scenes(batch, self._class_vocabulary())

    def _class_vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self._given_classes) if self._given_classes else None

    def describe_processing(self, dataset: SceneDataset | None) -> dict[str, Any]:
        learned = {name: self.saved_processing.get(name) for name in ("width", "ref_width", "has_refs")}
        if dataset is not None:
            targets, refs, _ = dataset.examples
            learned = {
                "width": targets.rows.shape[1],
                "ref_width": refs.rows.shape[1],
                "has_refs": bool(len(refs.rows)),
            }
        labels = {
            "classes": self._given_classes or self.saved_processing.get("classes"),
            "label_kind": "numbers" if self.labelling.label_type == "float" else "class",
        }
        return learned | labels | _rendering(self.renderer) | {"scales_colours": False}

    def open_dataset(self, source: Any) -> SceneDataset:
        if isinstance(source, str | os.PathLike):
            path = locate(source)
            origin, scenes = str(path), open_scene_file(path, self.cache_dir)
        else:
            origin, scenes = "the source", from_python(source, labels_of_objects=self.labelling.task == "object")
        if isinstance(scenes, Configurations):
            raise DataError(f"{origin} is a configuration list, with no 'targets' section. Use ScenePairDataModule.")
        return SceneDataset(Examples.of(scenes, self.labelling, origin), self.renderer)


class ScenePairDataModule(DataModule):
    """Same/different pairs from a configuration list. `val_fraction` and `test_fraction` hold out whole ids.

    A batch holds `index` (first scene * scenes in the file + second scene), `targets` and `refs` (`Ragged`
    float32 [n, 10], with colours on 0-1) and `label` (int64 [B], 1 for the same id).

    Args:
        train: A configuration list, or `Configurations`.
        val: A list, or {name: list}.
        test: A list, or {name: list}.
        predict: A list, or {name: list}.
        epsilon: Keep the share epsilon / (1 - epsilon) of the different-id pairs, so all from 0.5 on. By default
            as many are kept as there are same-id pairs. `split_seed` fixes which.
        one_hot: Give `label` as float32 [B, 2]: (1, 0) for different and (0, 1) for the same.
        render: Add `target_image` and `ref_image`: float32 [B, 3, render, render] RGB on 0-1.
        view: What images show: -20 to 40, the world from 0 to 20, or each scene's bounding square.
    """

    batch_settings = (*DataModule.batch_settings, "epsilon", "one_hot", "render", "view")
    adjustable_settings = ("epsilon", "one_hot", "render", "view")
    processor_class = SceneProcessor

    def __init__(
        self,
        *,
        train: SceneSource = None,
        val: SceneSources = None,
        test: SceneSources = None,
        predict: SceneSources = None,
        epsilon: float | None = None,
        one_hot: bool = False,
        render: int | None = None,
        view: View = "wide",
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        if epsilon is not None and not (isinstance(epsilon, Real) and 0 <= epsilon <= 1):
            raise ConfigError(f"epsilon must be from 0 to 1, but is {epsilon!r}.")
        self.epsilon, self.one_hot, self.renderer = epsilon, bool(one_hot), _renderer(render, view)

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(join_samples, ragged=("targets", "refs"))

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_scenes(batch, self._class_vocabulary(), pairs=True)

    def _class_vocabulary(self) -> Vocabulary:
        return Vocabulary(["different", "same"])

    def describe_processing(self, dataset: PairDataset | None) -> dict[str, Any]:
        objects = {"width": WIDTH, "ref_width": WIDTH, "has_refs": True, "scales_colours": True}
        return objects | _rendering(self.renderer) | {"classes": self._class_vocabulary().names}

    def open_dataset(self, source: Any) -> PairDataset:
        if isinstance(source, Configurations):
            origin, content = "The source", checked_configurations(source)
        else:
            path = locate(source)
            opened = open_scene_file(path, self.cache_dir)
            if not isinstance(opened, Configurations):
                raise DataError(f"{path} holds labelled examples, and is no configuration list. Use SceneDataModule.")
            origin, content = str(path), opened
        return PairDataset(
            scenes=unit_scenes(content, origin),
            ids=content.ids,
            members=np.arange(len(content.ids)),
            origin=origin,
            rate=None if self.epsilon is None else self.epsilon / max(1 - self.epsilon, self.epsilon),
            seed=self.split_seed,
            one_hot=self.one_hot,
            renderer=self.renderer,
        )


def _rendering(renderer: Renderer | None) -> dict[str, Any]:
    return {"render": renderer and renderer.pixels, "view": renderer and renderer.view}


def _renderer(pixels: int | None, view: str) -> Renderer | None:
    one_of("view", view, (*SPANS, "fit"))
    return None if pixels is None else Renderer(pixels, view)
