"""What `normalize` asks for, and the statistics of each key that it scales."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.patterns import closest_first, is_pattern, matches, without_next
from feedline.datamodules.trajectories.scaling import (
    PARTS_OF_MODE,
    Statistics,
    as_statistics,
    shift_and_scale,
    without_noise,
)
from feedline.errors import ConfigError, listed
from feedline.util.arguments import one_of
from feedline.util.versions import check_version

_IMAGENET = {"mode": "mean_std", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_VERSION = 1


class Normalization:
    """One object serves all splits, so that a checkpoint's statistics reach those that are already open."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, str) and given == "imagenet":
            given = {"*": given}
        if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
            raise ConfigError(f"normalize takes {{key: mode}}, such as {{'action': 'min_max'}}, but is {given!r}.")
        self.asked = {name: _checked(f"normalize[{name!r}]", value) for name, value in (given or {}).items()}
        """The argument, as plain values."""
        self.named = [name for name, value in self.asked.items() if value is not None and not is_pattern(name)]
        self.modes = {name: _mode_of(self.asked[name]) for name in self.named}
        """The mode of each key, once `assign` has seen those that patterns match."""
        self.statistics: dict[str, Statistics] = {}
        self._scalings: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._given: set[str] = set()
        self._patterns = closest_first(filter(is_pattern, self.asked))

    def assign(self, layouts: Mapping[str, Layout], picture_dtype: str, *, scales_next: bool) -> None:
        """Find each of these keys' mode, and take the statistics that were given for it.

        Args:
            scales_next: Whether `next_obs/x` follows a plain entry for `obs/x`, unless it has an entry itself.
        """
        named = {layouts[name].stored_name: name for name in self.named if name in layouts}
        for name, layout in layouts.items():
            entry = self._entry_of(name, layout, picture_dtype)
            earlier = named.get(without_next(layout.stored_name))
            if entry is None and earlier is not None and layouts[earlier].kind == layout.kind:
                if scales_next:
                    entry = earlier
                else:  # a split may have been opened before the checkpoint was loaded
                    self.modes.pop(name, None)
                    self._scalings.pop(name, None)
            if entry is None or self.asked[entry] is None:
                continue
            asked = self.asked[entry]
            self.modes[name] = _mode_of(asked)
            if asked == "imagenet" and layout.kind != "picture":
                raise ConfigError(f"normalize[{name!r}] is 'imagenet', which is for pictures. Choose 'mean_std'.")
            if asked != self.modes[name]:
                self._given.add(name)
            if name in self.statistics:
                self.update({name: self.statistics[name]})
            elif name in self._given:
                self.update({name: _fitted(entry, _IMAGENET if asked == "imagenet" else asked, name, layout)})

    def refuse_idle_patterns(self, layouts: Mapping[str, Layout], picture_dtype: str) -> None:
        for pattern in self._patterns:
            if not any(self._takes(pattern, name, layout, picture_dtype) for name, layout in layouts.items()):
                raise ConfigError(
                    f"normalize has the pattern {pattern!r}, which matches none of {listed(map(repr, layouts))}. A "
                    "pattern takes floats and depth maps, and pictures unless dtype='uint8'. 'imagenet' takes only "
                    "pictures."
                )

    def refuse_patterns_of_stored_names(self, layouts: Mapping[str, Layout], picture_dtype: str) -> None:
        """A renamed key would drop out of a pattern unseen, as long as that matches another key."""
        for name, layout in layouts.items():
            if self._entry_of(name, layout, picture_dtype) is not None:
                continue
            entry = self._entry_of(layout.stored_name, layout, picture_dtype)
            if entry in self._patterns and self.asked[entry] is not None:
                raise ConfigError(
                    f"normalize has the pattern {entry!r}, which matches {layout.stored_name!r}, but a batch calls "
                    f"that {name!r}. Give {name!r} an entry of its own, which is None if it is not to be scaled."
                )

    def refuse_other_shapes(self, layouts: Mapping[str, Layout], origin: object) -> None:
        """Refuses keys of another shape than their statistics, which might otherwise be broadcast."""
        for name, (shift, _) in self._scalings.items():
            layout = layouts.get(name)
            if layout is not None and layout.kind == "numbers" and list(shift.shape) != layout.chosen_shape:
                raise ConfigError(
                    f"{name!r} of {origin} is {layout.chosen_shape} a frame, and training's statistics are for "
                    f"{list(shift.shape)}. Give another robot a module of its own."
                )

    def agrees_with(self, trained: Any, read: Iterable[str] | None) -> bool:
        """Whether the keys that are `read`, or all, are scaled as under this other value of the argument."""
        other = Normalization(trained).asked
        names = None if read is None else list(read)
        needed = [entry for entry in other if names is None or any(matches(name, entry) for name in names)]
        return all(self.asked.get(entry) == other.get(entry) for entry in (*self.asked, *needed))

    def missing(self) -> list[str]:
        return [name for name in self.modes if name not in self.statistics]

    def computed(self) -> list[str]:
        """The keys that are scaled by statistics which were not given."""
        return [name for name in self._scalings if name not in self._given]

    def update(self, statistics: Mapping[str, Statistics]) -> None:
        self.statistics |= statistics
        for name, own in statistics.items():
            if name in self.modes and own.keys() >= set(PARTS_OF_MODE[self.modes[name]]):
                self._scalings[name] = shift_and_scale(self.modes[name], own)

    def scaling(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """What to subtract, and what to divide by."""
        if name in self._scalings:
            return self._scalings[name]
        if name not in self.modes:
            raise ConfigError(f"{name!r} is not normalised. normalize names {listed(map(repr, self.modes))}.")
        raise ConfigError(
            f"normalize needs the statistics of {name!r}. Give the DataModule train=..., or load a checkpoint that "
            "was trained with it."
        )

    def scaling_for(self, name: str, values: Any) -> tuple[Any, Any]:
        """A key's shift and scale, on the device of `values` if that is a tensor."""
        shift, scale = self.scaling(name)
        tail = np.shape(values)[len(np.shape(values)) - shift.ndim :]
        if len(tail) != shift.ndim or any(own not in (1, side) for own, side in zip(shift.shape, tail, strict=True)):
            raise ConfigError(f"Values of {name!r} must end in {list(shift.shape)}, but are {list(np.shape(values))}.")
        if not isinstance(values, torch.Tensor):
            return shift, scale
        return torch.from_numpy(shift).to(values.device), torch.from_numpy(scale).to(values.device)

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "keys": {name: dict(self.statistics[name]) for name in self._scalings}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The checkpoint's normalisation", state, _VERSION)
        self.update({name: {part: each.cpu() for part, each in own.items()} for name, own in state["keys"].items()})

    def _entry_of(self, name: str, layout: Layout, picture_dtype: str) -> str | None:
        """Under patterns `next_obs/x` is scaled as `obs/x` is, unless an entry singles it out."""
        if name in self.asked:
            return name
        earlier = without_next(name)
        own = [each for each in self._patterns if self._takes(each, name, layout, picture_dtype)]
        of_earlier = [each for each in self._patterns if self._takes(each, earlier, layout, picture_dtype)]
        if own and own[0] not in of_earlier:
            return own[0]
        if not of_earlier:
            return None
        return earlier if earlier in self.asked else of_earlier[0]

    def _takes(self, pattern: str, name: str, layout: Layout, picture_dtype: str) -> bool:
        """Whole numbers, such as a frame's index, are scaled only by their own name."""
        if not matches(name, pattern):
            return False
        if self.asked[pattern] is None:
            return True
        if layout.kind == "picture":
            return picture_dtype == "float32"
        return self.asked[pattern] != "imagenet" and (layout.dtype == "float32" or layout.kind == "depth")


def _mode_of(asked: Any) -> str:
    if isinstance(asked, dict):
        return asked["mode"]
    return "mean_std" if asked == "imagenet" else asked


def _checked(argument: str, given: Any) -> Any:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        return one_of(argument, given if isinstance(given, str) else repr(given), (*PARTS_OF_MODE, "imagenet"))
    possible = [mode for mode, parts in PARTS_OF_MODE.items() if all(part in given for part in parts)]
    mode = given.get("mode", possible[0] if len(possible) == 1 else None)
    if mode not in possible:
        raise ConfigError(
            f"{argument} has {listed(map(repr, given))}. Give 'mean' and 'std', 'min' and 'max', or 'q01' and 'q99'. "
            "Beside several pairs, add 'mode': 'mean_std', 'min_max' or 'quantiles'."
        )
    known = [part for each in possible for part in PARTS_OF_MODE[each]]
    parts = {part: _checked_numbers(f"{argument}[{part!r}]", given[part]) for part in known}
    low, high = (parts[part] for part in PARTS_OF_MODE[mode])
    if len({values.shape for values in parts.values() if values.ndim}) > 1:
        raise ConfigError(f"The statistics of {argument} differ in their shapes. Give each one value for each number.")
    if (high < (0 if mode == "mean_std" else low)).any():
        raise ConfigError(f"{argument} has a negative spread, in {PARTS_OF_MODE[mode][1]!r}. Correct it.")
    return {"mode": mode} | {part: values.tolist() for part, values in parts.items()}


def _checked_numbers(argument: str, given: Any) -> np.ndarray:
    try:
        values = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not values.size or not (abs(values) <= np.finfo(np.float32).max).all():
        raise ConfigError(f"{argument} takes a finite number or a list of them, but is {given!r}.")
    return values


def _fitted(entry: str, given: Mapping[str, Any], name: str, layout: Layout) -> Statistics:
    """Given statistics, in the shape of a key's own."""
    shape = {"picture": [3, 1, 1], "depth": [1]}.get(layout.kind, layout.chosen_shape)
    parts = {part: np.array(values) for part, values in given.items() if part != "mode"}
    for part, values in parts.items():
        if values.size == np.prod(shape) and (values.ndim == 1 or values.shape == tuple(shape) or values.size == 1):
            parts[part] = values.reshape(shape)
        elif values.size == 1 or list(values.shape) == shape[-1:]:
            parts[part] = np.broadcast_to(values.ravel() if shape else values, shape)
        else:
            raise ConfigError(
                f"normalize[{entry!r}] has a {part!r} of the shape {list(values.shape)}, and {name!r} needs {shape}: "
                "one value for each channel or number, in the order of joints and without padding."
            )
        if layout.kind == "picture" and values.max() > 1:
            raise ConfigError(f"normalize[{entry!r}] is for pictures on 0 to 1, so divide its {part!r} by 255.")
    return as_statistics(without_noise(parts))
