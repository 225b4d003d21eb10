"""What equal types do not show, and sets must share to be served together."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.datamodules.trajectories.depth import cut_shape, resized_size
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.patterns import without_case
from feedline.datamodules.trajectories.recipe import BatchOptions
from feedline.errors import ConfigError
from feedline.util.hparams import describe_changes


class Convention(NamedTuple):
    """Something that sets must share, and the argument that reconciles it."""

    value: Any
    argument: str
    """The one that makes it agree with another's."""


Conventions = dict[str, Convention]


def meaning_of(rate: float | None, layouts: Mapping[str, Layout], options: BatchOptions) -> Conventions:
    """One set's frame rate, if a window counts in it, and the order of each key's joints.

    An order is listed under its joints' names, so that only the same joints are compared. Others are another robot's.
    """
    meaning: Conventions = {}
    if rate and any(step != 0 for steps in options.window.values() for step in steps):
        meaning["the number of frames a second"] = Convention(round(rate, 1) if rate < 10 else round(rate), "fps")
    for name, layout in layouts.items():
        joints = without_case(layout.served_joints or [])
        if joints:
            meaning[f"the order of {sorted(joints)} in {name!r}"] = Convention(joints, "joints")
    return meaning


def forms_of(layouts: Mapping[str, Layout], options: BatchOptions) -> Conventions:
    """Each is listed under its key, so that a camera which another robot lacks is no difference."""
    forms: Conventions = {}
    for name, layout in layouts.items():
        if layout.kind == "text":
            continue
        if layout.kind == "picture":
            size = options.pictures.cropping.output_size or resized_size(layout, options.pictures)
            forms[f"the size of {name!r}"] = Convention(list(size), "resize")
            forms["the type of pictures"] = Convention(options.pictures.dtype, "dtype")
        elif layout.kind == "depth":
            forms[f"the size of {name!r}"] = Convention(cut_shape(layout, options.pictures), "resize")
        else:
            shape = [layout.padded_to] if layout.padded_to else layout.chosen_shape
            forms[f"the shape of {name!r}"] = Convention(shape, "pad_to")
            # Without a mask of its own, a robot's numbers would all count as padding.
            forms[f"whether {name!r} is padded"] = Convention(layout.padded_to is not None, "pad_to")
        forms[f"the window of {name!r}"] = Convention(list(options.window.get(name, ())), "window")
        forms[f"the scaling of {name!r}"] = Convention(options.normalization.modes.get(name, "none"), "normalize")
    return forms


def values_of(conventions: Conventions) -> dict[str, Any]:
    return {name: each.value for name, each in conventions.items()}


def shared_meaning(meanings: Sequence[tuple[object, Conventions]]) -> Conventions:
    """The conventions of all these origins together."""
    shared: Conventions = {}
    for number, (origin, meaning) in enumerate(meanings):
        differing = [name for name, each in meaning.items() if shared.get(name, each) != each]
        if differing:
            first, own = next(pair for pair in meanings[:number] if differing[0] in pair[1])
            raise ConfigError(
                f"{origin} does not fit {first}: {describe_changes(values_of(own), values_of(meaning))}. Set "
                f"{meaning[differing[0]].argument} to make them agree, or mix_unlike=True to serve them as they are "
                "stored."
            )
        shared |= meaning
    return shared
