"""The base of every source's processor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import torch

from feedline.dataset import Batch
from feedline.datasets.transforms import Transform
from feedline.datasets.vision import ImageKeys
from feedline.delivery.transforming import SeededTransform
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError, listed
from feedline.serving.labels import Labels
from feedline.serving.samples import column_of
from feedline.util.arguments import whole_number

Settings = Mapping[str, Any]
"""Plain values and tensors, as a weights-only checkpoint holds them."""
Restorer = Callable[[Any, Batch], Any]
"""A function of a model's values and the batch that it was given."""

VERSION = 1


class Processor(ABC):
    """Evaluation's preprocessing of one raw sample, and the way back from a model's output.

    It comes from `DataModule.processor()` or `load_processor`. It needs no data, pickles, and serves several threads.

    Args:
        settings: What the DataModule's `describe_processing` gave, with what all sources share.
        given: The user's objects, by the names in `user_arguments`.
    """

    user_arguments: ClassVar[tuple[str, ...]] = ("eval_transform",)
    """The arguments that evaluation depends on, and that may be objects which no checkpoint holds."""

    def __init__(self, settings: Settings, **given: Any) -> None:
        self.settings = settings
        self.given: dict[str, Any] = {name: given.get(name) for name in self.user_arguments}
        self.labels = Labels(settings["classes"], settings["label_kind"], settings["has_appended_classes"])
        if self.given["eval_transform"] is not None:
            Transform("eval_transform", self.given["eval_transform"])  # which refuses what is no transform

    # What a source writes

    @abstractmethod
    def build(self, sample: Any, index: int) -> Batch:
        """The batch of one that the source's dataset builds for this sample, were it stored at `index`."""

    @abstractmethod
    def steps(self) -> list[dict[str, Any]]:
        """What `build` does, in order. Each has its name under "step", and then its numbers."""

    def restorers(self) -> dict[str, Restorer]:
        """How the values of each key are turned back. A source adds its own to these."""
        return {"label": lambda values, _: self.labels.names_of(values)}

    def image_keys(self, batch: Batch) -> ImageKeys:
        """Which keys of a built batch follow its image through torchvision's transforms."""
        return ImageKeys()

    def rows_in(self, batch: Batch) -> int:
        """The samples in a built batch. They are more than one where evaluation cuts a file into several samples."""
        return 1

    # What users call

    def __call__(self, sample: Any, *, index: int = 0) -> Any:
        """The batch of one that evaluation would give for a raw sample, without `index`.

        Under `as_tuple` it is that tuple, with None for what the sample does not have, such as its label.

        Args:
            index: The sample's stored position, where evaluation draws by it, as for the points of a shape.
        """
        batch = self.whole_batch(sample, whole_number("index", index, minimum=0))
        if self.settings["as_tuple"] is not None:
            return tuple(batch.get(key) for key in self.settings["as_tuple"])
        return {key: values for key, values in batch.items() if key != "index"}

    def restore(self, key: str, values: Any, batch: Any = None) -> Any:
        """Turn a model's output for a whole batch back into the data's own terms.

        For "label", class numbers [B] or scores [B, K] become a list of names. With several labels, each sample gets
        the names whose probability is above a half. Those scores must be probabilities, and not logits.

        Args:
            key: One of `restorable`.
            values: A tensor on any device, an array or a list.
            batch: What the model was given, from this processor or from an evaluation loader.
        """
        restorers = self.restorers()
        if key not in restorers:
            raise ConfigError(f"{key!r} is nothing that this processor restores. These are: {listed(restorers)}.")
        if isinstance(batch, list | tuple) and self.settings["as_tuple"] is not None:
            named = zip(self.settings["as_tuple"], batch, strict=False)
            batch = {name: column for name, column in named if column is not None}
        if batch is None:
            batch = {}
        if not isinstance(batch, Mapping):
            raise DataError(f"The batch is a {type(batch).__name__}. Expected the whole batch, with all its keys.")
        return restorers[key](values, dict(batch))

    @property
    def classes(self) -> list[str] | None:
        """The names of the labels 0, 1 and so on, or None if they have none."""
        return self.labels.classes

    @property
    def restorable(self) -> list[str]:
        """The keys that `restore` takes."""
        return list(self.restorers())

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON: the "steps" in order with their numbers, the "classes", and all other "settings"."""
        steps = self.steps()
        if self.given["eval_transform"] is not None:
            steps = [*steps, own_step("eval_transform", self.given["eval_transform"])]
        settings = {name: value for name, value in self.settings.items() if name != "classes"}
        return as_json({"steps": steps, "classes": self.classes, "settings": settings})

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self.given), (self.settings,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(step['step'] for step in self.steps())})"

    # For sources

    def whole_batch(self, sample: Any, index: int) -> Batch:
        """A sample's batch after `eval_transform`, as a dict with `index`."""
        built = {key: values for key, values in self.build(sample, index).items() if key != "index"}
        indices = index + np.arange(self.rows_in(built))
        batch = {"index": torch.from_numpy(indices)} | built
        return batch if self.given["eval_transform"] is None else self._transformed(batch, indices)

    def columns_of(self, fields: Mapping[str, Any]) -> Batch:
        """The label and the other fields that came with a sample, as a batch of one holds them."""
        columns = {}
        for key, value in fields.items():
            is_free_text = isinstance(value, str) and self.classes is None
            if key == "label" and not is_free_text:
                columns[key] = self.labels.column_of(value)
            else:
                columns[key] = column_of(value, key)
        return columns

    def draws(self, index: int) -> Draws:
        """Evaluation's random numbers for the sample at this stored position."""
        return Draws.for_evaluation(self.settings["split_seed"], np.array([index]))

    def _transformed(self, batch: Batch, indices: np.ndarray) -> Batch:
        transform = Transform("eval_transform", self.given["eval_transform"])
        transform.image_keys = self.image_keys(batch)
        seeded = SeededTransform(transform, self.settings["split_seed"])
        draws = Draws.for_evaluation(self.settings["split_seed"], indices)
        keys = list(batch)
        try:
            return seeded.once(batch, cast(Any, None), (indices, draws))
        except KeyError as error:
            error.add_note(f"eval_transform raised this for a raw sample, whose batch has only {listed(keys)}.")
            raise


def own_step(argument: str, given: Any) -> dict[str, Any]:
    """The entry of `steps` for a user's callable, of which JSON can hold only a description."""
    return {"step": argument, "code": getattr(given, "__qualname__", None) or repr(given)}


def as_json(value: Any) -> Any:
    """A value for JSON, with lists for tuples, arrays and tensors, and texts for keys."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return value
