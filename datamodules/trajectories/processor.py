"""A robot's live observations as evaluation's batches, and a policy's actions in the robot's units."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.formats.base import Key
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.normalization import Normalization
from feedline.datamodules.trajectories.observations import (
    guessed_layout,
    is_observed,
    live_numbers,
    live_picture,
    value_in,
)
from feedline.datamodules.trajectories.recipe import BatchOptions, WindowRecipe, pictures_of, real_dimensions
from feedline.datamodules.trajectories.units import to_stored_units
from feedline.datamodules.trajectories.windows import checked_window
from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.kernels.memory import MemoryPool
from feedline.samples.stage import checked_transforms
from feedline.serving.processor import Processor, Restorer, Settings, own_step
from feedline.serving.samples import column_of, require_keys

Observation = Mapping[str, Any]

_EDGES = {"repeat": "the nearest observation", "zero": "0, after normalising", "drop": "the nearest observation"}


class RobotProcessor(Processor):
    """Takes a dict of one observation, or a list of them that ends with the newest, one for each step of `window`.

    Values are as the training data stores them, under their stored names or those of a batch. Actions, rewards and the
    like may be left out. `restore` takes the name of any key of numbers.
    """

    user_arguments = ("eval_transform", "eval_augment")

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._layouts = {name: Layout(**layout) for name, layout in settings["keys"].items()}
        """Each key's layout. Empty for a checkpoint that does not describe its keys."""
        normalization = Normalization(settings["normalize"])
        normalization.update(settings["statistics"])
        self._options = BatchOptions(
            window=checked_window(settings["window"]),
            edges=settings["edges"],
            pictures=pictures_of(settings["resize"], settings["keep_aspect"], settings["crop"], settings["dtype"]),
            normalization=normalization,
            eval_augment=checked_transforms("eval_augment", self.given["eval_augment"]),
            evaluation_seed=settings["split_seed"],
        )
        self.needs = [name for name in self._layouts or settings["named"] if self._is_needed(name)]
        """The keys that an observation must have."""
        self.history = 1 - min([0, *(min(self._steps_of(name)) for name in self.needs)])
        """How many of the latest observations the windows reach."""
        self._memory = MemoryPool()

    def build(self, sample: Any, index: int) -> Batch:
        history = _as_history(sample)
        newest = history[-1]
        layouts = self._layouts or self._guessed_layouts(newest)
        layouts = {name: each for name, each in layouts.items() if self._value(newest, name, each) is not None}
        if not layouts.keys() >= set(self.needs):
            require_keys([*layouts, *(key for key in newest if key not in self.needs)], self.needs, "The observation")
        if self._options.edges == "drop" and len(history) < self.history:
            raise DataError(
                f"The policy was trained on whole windows, under edges='drop', and has {len(history)} observation(s). "
                f"Give a list of the last {self.history}."
            )
        recipe = WindowRecipe(self._options, layouts)
        batch: Batch = {"index": torch.tensor([index])}
        for name, layout in layouts.items():
            batch |= self._gathered(name, layout, history, recipe)
        for name, layout in self._layouts.items():
            if layout.reference:
                current = self._numbers(layout.reference, self._layouts[layout.reference], newest)
                batch[f"{name}_origin"] = torch.from_numpy(layout.origin(current[None]))
        batch |= self._own_keys(newest)
        batch = recipe.finish(batch, np.array([index]), None, lambda _: "the observation")
        return batch | self._padding_of([name for name in self._layouts if name not in layouts], batch)

    def restorers(self) -> dict[str, Restorer]:
        """Padding is dropped, scaling undone, the current state added, and the joints put in their stored order."""
        normalization = self._options.normalization
        names = [name for name, layout in self._layouts.items() if layout.kind != "text"] or normalization.modes
        return {name: partial(self._restore, name) for name in names}

    def steps(self) -> list[dict[str, Any]]:
        settings, layouts = self.settings, self._layouts
        steps: list[dict[str, Any]] = [{"step": "observe", "needs": self.needs, "keys": self._described_keys()}]

        def add(step: str, keys: Any, **numbers: Any) -> None:
            if keys:
                steps.append({"step": step, "keys": keys, **numbers})

        add("flip", [name for name, each in layouts.items() if each.flipped], direction="top to bottom")
        add("window", settings["window"], fps=settings["fps"], beyond_the_history=_EDGES[settings["edges"]])
        add("joints", {name: each.chosen for name, each in layouts.items() if each.chosen}, values="stored places")
        steps += self._picture_steps()
        relative = {name: each for name, each in layouts.items() if each.reference}
        pairs = {name: {"minus": each.reference, "places": each.origins} for name, each in relative.items()}
        add("relative", pairs, rule="the newest value at each place is subtracted, and -1 leaves a number absolute")
        if self.given["eval_augment"] is not None:
            steps.append(own_step("eval_augment", self.given["eval_augment"]))
        scalings = {name: self._options.normalization.scaling(name) for name in settings["normalize"]}
        numbers = {name: {"shift": shift, "scale": scale} for name, (shift, scale) in scalings.items()}
        add("normalize", numbers, formula="(value - shift) / scale, with pictures on 0 to 1")
        add("pad", {name: each.padded_to for name, each in layouts.items() if each.padded_to}, value=0)
        return steps

    def _described_keys(self) -> dict[str, Any]:
        parts = ("stored_name", "kind", "shape", "dtype", "joints")
        return {name: {part: layout[part] for part in parts} for name, layout in self.settings["keys"].items()}

    def _picture_steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        filters = {"picture": "Pillow's bilinear, with antialiasing", "depth": "nearest"}
        keys = {name: filters[each.kind] for name, each in self._layouts.items() if each.kind in filters}
        if self._layouts and not keys:
            return []
        steps: list[dict[str, Any]] = []
        if settings["resize"]:
            rule = "by one factor until it just covers size" if settings["keep_aspect"] else "to exactly size"
            steps.append({"step": "resize", "keys": keys, "size": settings["resize"], "rule": rule})
        if settings["crop"]:
            corner = "half of what is spare, rounded to the even number"
            steps.append({"step": "crop", "keys": list(keys), "size": settings["crop"], "top_and_left": corner})
        values = "float32 on 0 to 1" if settings["dtype"] == "float32" else "uint8"
        return [*steps, {"step": "pictures", "order": "rgb", "shape": "[1, ..., 3, H, W]", "values": values}]

    def _steps_of(self, name: str) -> tuple[int, ...]:
        return self._options.window.get(name, (0,))

    def _is_needed(self, name: str) -> bool:
        if any(layout.reference == name for layout in self._layouts.values()):
            return True
        layout = self._layouts.get(name)
        if (layout and layout.kind == "text" and name != "task") or name in self._unobserved_columns():
            return False
        return is_observed(name, layout, self._steps_of(name), is_named=name in self.settings["named"])

    def _unobserved_columns(self) -> list[str]:
        """`columns` also names what only describes a recording, such as its operator."""
        layouts = self._layouts
        single = [name for name in self.settings["columns"] if name in layouts and np.prod(layouts[name].shape) == 1]
        return [name for name in single if name not in (*self.settings["window"], *self.settings["normalize"], "task")]

    def _guessed_layouts(self, observation: Observation) -> dict[str, Layout]:
        columns = self.settings["columns"]
        names = list(self.settings["named"])
        if self.settings["reads_all"]:
            names += [name for name in observation if name not in (*columns.values(), "episode", "frame", "task")]
        layouts = {}
        for name in names:
            value = observation.get(name, observation.get(columns.get(name)))
            if value is not None:
                layouts[name] = guessed_layout(name, columns.get(name, name), value)
        return layouts

    def _value(self, observation: Observation, name: str, layout: Layout) -> Any:
        return value_in(observation, name, layout, self._layouts)

    def _gathered(self, name: str, layout: Layout, history: Sequence[Observation], recipe: WindowRecipe) -> Batch:
        """A key and its mask. The history stands for an episode whose last frame is the sample's."""
        if layout.kind == "text":
            return {name: [_text(name, self._value(history[-1], name, layout))]}
        places = len(history) - 1 + np.array(self._steps_of(name))
        distinct, rows = np.unique(places.clip(0, len(history) - 1), return_inverse=True)
        rows = rows[None] if name in self._options.window else rows
        observations = [history[place] for place in distinct.tolist()]
        if any(self._value(each, name, layout) is None for each in observations):
            raise DataError(f"An earlier observation lacks {name!r}, whose window is {list(self._steps_of(name))}.")
        if layout.kind == "picture":
            pictures = recipe.pictures(training=False)
            frames = [live_picture(name, self._value(each, name, layout), layout, pictures) for each in observations]
            key = Key(frames[0].shape, "uint8")
            pictures.check_crop(name, key)
            values = pictures.spread(frames, key, rows, None, self._memory)
        else:
            values = torch.from_numpy(np.stack([self._numbers(name, layout, each) for each in observations])[rows])
        if name not in self._options.window:
            return {name: values}
        return {name: values, f"{name}_mask": torch.from_numpy((places >= 0) & (places < len(history)))[None]}

    def _numbers(self, name: str, layout: Layout, observation: Observation) -> np.ndarray:
        values = layout.choose(live_numbers(name, self._value(observation, name, layout), layout))
        is_used = name in self._options.normalization.modes or any(e.reference == name for e in self._layouts.values())
        if is_used and layout.kind == "numbers" and not np.isfinite(values).all():
            raise DataError(f"The observation's {name!r} holds NaN or infinity, as none in training did.")
        return values

    def _own_keys(self, observation: Observation) -> Batch:
        """An observation's episode, frame and task.

        Where training had several tasks and none is given, there is none.
        """
        batch = {key: column_of(observation[key], key) for key in ("episode", "frame") if key in observation}
        task = observation.get("task", self.settings["task"])
        if task is not None and "task" not in self._layouts:
            batch["task"] = [_text("task", task)]
        return batch

    def _padding_of(self, absent: list[str], batch: Batch) -> Batch:
        """What a policy needs to know of the keys that it is to predict."""
        padding = {}
        for name in absent:
            layout = self._layouts[name]
            if layout.padded_to:
                padding[f"{name}_dims"] = real_dimensions(layout, 1)
            if layout.reference:
                padding[f"{name}_origin"] = layout.padded(batch[f"{name}_origin"])
        return padding

    def _restore(self, name: str, values: Any, batch: Batch) -> Any:
        return to_stored_units(name, values, self._layouts.get(name), self._options.normalization, batch)


def _as_history(sample: Any) -> Sequence[Observation]:
    history = [sample] if isinstance(sample, Mapping) else sample
    if not isinstance(history, Sequence) or not history or not all(isinstance(each, Mapping) for each in history):
        raise DataError(
            f"A robot's observation is a dict, or a list of dicts with the newest last, and not this "
            f"{type(sample).__name__}."
        )
    return history


def _text(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, str):
        raise DataError(f"The observation's {name!r} is a {type(value).__name__}. Expected one text.")
    return value
