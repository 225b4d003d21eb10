"""The values of a live observation, as a set's reader would give them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import torch

from feedline.codecs.rasters import Asked
from feedline.datamodules.trajectories.formats.base import Key, channels_last, numbers_key, picture_shape
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.pictures import CameraGeometry, resize_picture
from feedline.errors import DataError
from feedline.serving.pictures import given_picture
from feedline.serving.samples import as_array, check_shape, is_path, read_given

_OUTCOME = re.compile(r"(?<![a-z])(actions?|rewards?|dones?|next|success)(?![a-z])", re.IGNORECASE)
_OBSERVATION = re.compile(r"obs(ervations?)?[./]|state$", re.IGNORECASE)
"""The name of an observation. It wins over `_OUTCOME`, as in `obs/last_action`."""


def is_observed(name: str, layout: Layout | None, steps: tuple[int, ...], *, is_named: bool) -> bool:
    """Whether a robot knows this key before it acts, so that an observation must have it."""
    stored_name = name if layout is None else layout.stored_name
    if min(steps) > 0:
        return False
    if _OBSERVATION.match(stored_name):
        return True
    if _OUTCOME.search(f"{name} {stored_name}"):
        return False
    return is_named or (layout is not None and layout.kind in ("picture", "depth"))


def value_in(observation: Mapping[str, Any], name: str, layout: Layout, names: Mapping[str, Layout]) -> Any:
    """An observation's value under the key's name in a batch, or else its stored one. None if it has neither."""
    if name in observation or layout.stored_name in names:
        return observation.get(name)
    return observation.get(layout.stored_name)


def guessed_layout(name: str, stored_name: str, value: Any) -> Layout:
    """A layout from a value, for a checkpoint that does not describe its keys."""
    layout = Layout(stored_name=stored_name, kind="text", shape=[], dtype="str")
    if isinstance(value, str):
        return layout
    array = as_array(value, f"The observation's {name!r}")
    if array.ndim >= 2 and stored_name.startswith(("obs/", "next_obs/")):
        raise DataError(
            f"The checkpoint does not say whether {name!r} was stored upside down, as LIBERO's pictures are. Use "
            "TrajectoryDataModule.load_from_checkpoint(path).processor() where its data is."
        )
    shape = picture_shape(array.shape)
    if shape is not None:
        return replace(layout, kind="picture", shape=list(shape), dtype="uint8")
    return replace(layout, kind="numbers", shape=list(array.shape), dtype=numbers_key((), array.dtype).dtype)


def live_picture(name: str, value: Any, layout: Layout, pictures: CameraGeometry) -> np.ndarray:
    """uint8 [H, W, 3]: upright and resized."""
    what = f"the observation's {name!r}"
    if isinstance(value, PIL.Image.Image) and value.mode == "RGB":
        pixels = np.asarray(value)
    elif is_path(value) or isinstance(value, bytes | PIL.Image.Image):
        pixels = _as_bytes(given_picture(read_given(value, what), Asked(channels=3)).pixels, what)
    else:
        pixels = _as_bytes(as_array(value, what.capitalize()), what)
    if pixels.ndim != 3 or not pixels.size or 3 not in (pixels.shape[0], pixels.shape[2]):
        raise DataError(f"The shape of {what} is {list(pixels.shape)}. Expected RGB, as {layout.shape} or [3, H, W].")
    pixels = channels_last(pixels)
    served = pictures.resized(Key(tuple(layout.shape), "uint8"))
    if pictures.resized(Key(pixels.shape, "uint8")) != served:
        check_shape(what, pixels.shape, layout.shape)
    return resize_picture(pixels[::-1] if layout.flipped else pixels, served)


def live_numbers(name: str, value: Any, layout: Layout) -> np.ndarray:
    """A copy in the key's type and stored shape, upright. A dict gives each number by the name of its joint."""
    what = f"the observation's {name!r}"
    if isinstance(value, Mapping):
        value = _by_joint(what, value, layout)
    stored = as_array(value, what.capitalize())
    if np.squeeze(stored).shape != tuple(side for side in layout.shape if side != 1):
        check_shape(what, stored.shape, layout.shape)
    stored = stored.reshape(layout.shape)
    if layout.flipped:
        stored = np.flip(stored, 1 if stored.ndim == 3 and len(stored) == 1 else 0)
    with np.errstate(over="ignore", invalid="ignore"):
        values = stored.astype(layout.dtype, order="C")
    if layout.dtype != "float32" and (values != stored).any():
        raise DataError(f"The values of {what} are {stored.dtype}, and do not fit {layout.dtype}, as training's did.")
    return values


def _by_joint(what: str, values: Mapping[str, Any], layout: Layout) -> list[Any]:
    if layout.joints is None:
        raise DataError(f"The training data has no names for the numbers of {what}. Give {layout.shape} in its order.")
    missing = [joint for joint in layout.served_joints or () if joint not in values]
    if missing:
        raise DataError(f"The joints {missing} are not in {what}. Expected {layout.served_joints}.")
    return [values.get(joint, 0) for joint in layout.joints]


def _as_bytes(pixels: np.ndarray | torch.Tensor, what: str) -> np.ndarray:
    """Floats are on 0 to 1, as LeRobot's are, or else whole levels, as PushT's."""
    pixels = np.asarray(pixels)
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "f" and 0 <= low <= high <= 1:
        return np.rint(pixels * np.float32(255)).astype(np.uint8)
    if 0 <= low <= high <= 255 and (pixels == np.rint(pixels)).all():
        return pixels.astype(np.uint8)
    raise DataError(f"The values of {what} are on {low:.3g} to {high:.3g}. Expected bytes, or floats on 0 to 1.")
