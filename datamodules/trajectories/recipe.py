"""From gathered windows to a batch. Datasets and processors share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.trajectories.cameras import CameraAugmentation
from feedline.datamodules.trajectories.depth import cut_maps
from feedline.datamodules.trajectories.layout import Layout, beside
from feedline.datamodules.trajectories.normalization import Normalization
from feedline.datamodules.trajectories.pictures import CameraGeometry
from feedline.datamodules.trajectories.windows import Rates, Steps
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.geometry import Geometry
from feedline.util.arguments import as_size, one_of


class BatchOptions(NamedTuple):
    """The arguments that decide what a batch holds of a window."""

    window: Mapping[str, Steps]
    edges: str
    pictures: CameraGeometry
    normalization: Normalization
    eval_augment: Any
    evaluation_seed: int
    augment: Any = None
    rates: Rates = Rates(None, None)
    columns: Sequence[str] = ()
    """The batch keys that `columns` names, which are fields too."""
    mix_unlike: bool = False


def pictures_of(resize: Any, keep_aspect: bool, crop: Any, dtype: str) -> CameraGeometry:
    """The cameras' geometry, from the arguments of these names."""
    if crop is None and keep_aspect:
        crop = resize
    return CameraGeometry(
        resizing=Geometry(resize=as_size("resize", resize), keep_aspect=keep_aspect),
        cropping=Geometry(crop=as_size("crop", crop)),
        dtype=one_of("dtype", dtype, ("float32", "uint8")),
    )


class WindowRecipe:
    """A gathered batch has each key's chosen numbers or cropped pictures, its mask, and any `<key>_origin`."""

    def __init__(self, options: BatchOptions, layouts: Mapping[str, Layout]) -> None:
        self.options, self.layouts = options, layouts
        self._depth = [name for name, layout in layouts.items() if layout.kind == "depth"]
        self._relative = [name for name, layout in layouts.items() if layout.reference]
        self._padded = [name for name, layout in layouts.items() if layout.padded_to]
        self.augmentations: dict[bool, CameraAugmentation] = {}
        """The cameras' augmentations, by whether it is training's."""
        for training, argument in ((True, "augment"), (False, "eval_augment")):
            given = getattr(options, argument)
            if given:
                self.augmentations[training] = CameraAugmentation(argument, given, layouts, options.pictures.dtype)
        self._bytes = replace(options.pictures, dtype="uint8")

    def pictures(self, *, training: bool) -> CameraGeometry:
        """What gathers them."""
        return self._bytes if training in self.augmentations else self.options.pictures

    def prepare(self, batch: Batch, draws: Draws | None) -> Batch:
        """What augmentation takes, from a gathered batch, which it changes."""
        for name in self._depth:
            layout = self.layouts[name]
            own = draws and draws.child(layout.camera or name)
            batch[name] = torch.from_numpy(cut_maps(batch[name].numpy(), layout, self.options.pictures, own))
        for name in self._relative:
            values = batch[name].float()
            batch[name] = values.sub_(beside(batch[f"{name}_origin"], values))
        return batch

    def finish(self, batch: Batch, indices: np.ndarray, draws: Draws | None, describe: Callable[[int], str]) -> Batch:
        """The batch that is served, from a gathered one, which it changes."""
        options = self.options
        batch = self.prepare(batch, draws)
        augmentation = self.augmentations.get(draws is not None)
        if augmentation is not None:
            batch = augmentation(batch, draws or Draws.for_evaluation(options.evaluation_seed, indices), describe)
        for name in options.normalization.modes:
            if name in self.layouts:
                batch[name] = self._scaled(name, batch[name])
        if options.edges == "zero":
            for name in options.window.keys() & self.layouts.keys():
                batch[name].numpy()[~batch[f"{name}_mask"].numpy()] = 0
        for name in self._padded:
            layout = self.layouts[name]
            batch[name] = torch.from_numpy(layout.padded(batch[name].numpy()))
            batch[f"{name}_dims"] = real_dimensions(layout, len(indices))
            if layout.reference:
                batch[f"{name}_origin"] = layout.padded(batch[f"{name}_origin"])
        return batch

    def _scaled(self, name: str, values: torch.Tensor) -> torch.Tensor:
        shift, scale = self.options.normalization.scaling(name)
        values = values.float()
        scaled = values.numpy()
        scaled -= shift
        scaled /= scale
        return values


def real_dimensions(layout: Layout, count: int) -> torch.Tensor:
    """`<key>_dims` for so many samples."""
    return torch.from_numpy(layout.padded(np.ones((count, *layout.chosen_shape), bool)))
