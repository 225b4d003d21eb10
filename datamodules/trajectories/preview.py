"""Windows as captioned videos: the cameras above a plot of the actions."""

import colorsys
import textwrap
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw, ImageFont

from feedline.datamodules.trajectories.dataset import TrajectoryDataset
from feedline.datamodules.trajectories.layout import Layout
from feedline.media import Image, Media, Video, as_text, to_pillow
from feedline.util.indices import evenly_spaced

_MOST_SAMPLES = 4
_MOST_CAMERAS = 4
_MOST_MOMENTS = 48
_MOST_CURVES = 16
_MOST_FPS = 10
_CAMERA_HEIGHT = 144
_PLOT_HEIGHT = 110
_LEAST_WIDTH = 300
_LINE = 15
_MARGIN = 6


def preview_windows(batch: Any, dataset: TrajectoryDataset) -> dict[str, Media] | None:
    """One video for each of the first samples. It plays through the steps of their windows."""
    if not isinstance(batch, dict) or not {"episode", "frame", "task"} <= batch.keys():
        return None
    layouts, options = dataset.layouts, dataset.options
    fps = options.rates.of(dataset.episodes[0][0])
    present = [name for name in dataset.frames.keys if isinstance(batch.get(name), torch.Tensor)]
    views_of = {kind: [name for name in present if layouts[name].kind == kind] for kind in ("picture", "depth")}
    cameras = [*views_of["picture"], *views_of["depth"]][:_MOST_CAMERAS]
    numbers = [name for name in present if layouts[name].kind == "numbers" and dataset.frames.keys[name].is_indexed]
    plotted = sorted(numbers, key=lambda name: ("action" not in name, name not in options.window, len(name)))[:1]
    steps = {name: np.array(options.window.get(name, (0,))) for name in [*cameras, *plotted]}
    if not steps or not all(_is_as_built(batch[name], layouts[name], options.window.get(name)) for name in steps):
        return None
    moments = np.unique(np.concatenate(list(steps.values())))
    moments = moments[evenly_spaced(len(moments), _MOST_MOMENTS)]
    videos: dict[str, Media] = {}
    for sample in range(min(len(batch["task"]), _MOST_SAMPLES)):
        place = f"episode {int(batch['episode'][sample])}, frame {int(batch['frame'][sample])}"
        caption = " ".join(as_text(f"{place}: {batch['task'][sample]}").split()).removesuffix(":")
        own = {name: _shown_values(batch, name, sample, dataset) for name in steps}
        pages = []
        for moment in moments.tolist():
            views = [_camera(own[name][abs(steps[name] - moment).argmin()]) for name in cameras]
            width = max(sum(view.width for view in views), _LEAST_WIDTH)
            plots = [_plot(name, own[name], steps[name], moments, moment, width) for name in plotted]
            pages.append(np.asarray(_page(caption, views, plots, width)).transpose(2, 0, 1))
        videos[f"window_{sample}"] = Video(np.stack(pages), min(max(fps or _MOST_FPS, 1), _MOST_FPS), caption)
    return videos


def _is_as_built(values: torch.Tensor, layout: Layout, steps: tuple[int, ...] | None) -> bool:
    """A transform may have changed it."""
    leading = 2 if steps else 1
    if values.ndim != leading + len(layout.shape) or (steps and values.shape[1] != len(steps)):
        return False
    if layout.kind == "numbers":
        return list(values.shape[leading:]) == ([layout.padded_to] if layout.padded_to else layout.chosen_shape)
    return layout.kind == "depth" or values.shape[-3] == 3


def _shown_values(batch: dict[str, Any], name: str, sample: int, dataset: TrajectoryDataset) -> torch.Tensor:
    """[T, ...] of one sample, unscaled and without padding. A depth map is a grey picture."""
    layout, options = dataset.layouts[name], dataset.options
    values = batch[name][sample].detach().cpu()
    if name not in options.window:
        values = values[None]
    if layout.padded_to:
        values = values[..., : layout.chosen_shape[0]]
    if name in options.normalization.modes:
        shift, scale = map(torch.from_numpy, options.normalization.scaling(name))
        values = values * scale + shift
    return _as_grey(values) if layout.kind == "depth" else values


def _as_grey(maps: torch.Tensor) -> torch.Tensor:
    """[T, 3, H, W], from black at a window's least value to white at its greatest. Holes are black."""
    if maps.ndim == 4:
        maps = maps[:, 0] if maps.shape[1] == 1 else maps[..., 0]
    finite = maps[maps.isfinite()].float()
    low, high = finite.aminmax() if len(finite) else (torch.tensor(0), torch.tensor(1))
    grey = ((maps - low) / (high - low)).nan_to_num(0, 0, 0)
    return grey[:, None].expand(-1, 3, -1, -1)


def _camera(pixels: torch.Tensor) -> PIL.Image.Image:
    picture = to_pillow(Image(pixels).pixels)
    return picture.resize((max(picture.width * _CAMERA_HEIGHT // picture.height, 1), _CAMERA_HEIGHT))


def _plot(name: str, values: Any, steps: np.ndarray, moments: np.ndarray, moment: int, width: int) -> PIL.Image.Image:
    """A curve for each number on one shared scale, and a line at the moment."""
    order = np.argsort(steps)
    curves = np.nan_to_num(values.double().numpy().reshape(len(steps), -1)[order, :_MOST_CURVES].T, posinf=0, neginf=0)
    plot = PIL.Image.new("RGB", (width, _PLOT_HEIGHT), "white")
    pen = ImageDraw.Draw(plot)
    low, high = curves.min(), curves.max()
    title = f"{as_text(name)} from {low:.4g} to {high:.4g}, at step {moment:+d}"
    pen.text((_MARGIN, 0), title, "dimgray", ImageFont.load_default(12))
    across = np.interp([moment, *steps[order]], moments[[0, -1]] + [-0.25, 0.25], [_MARGIN, width - _MARGIN]).tolist()
    pen.line([(across[0], _LINE + 2), (across[0], _PLOT_HEIGHT)], "gray")
    for number, curve in enumerate(curves):
        down = _PLOT_HEIGHT - _MARGIN - (curve - low) / (high - low or 1) * (_PLOT_HEIGHT - _LINE - 2 * _MARGIN)
        colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(0.6 + number / len(curves), 0.9, 0.8))
        points = list(zip(across[1:], down.tolist(), strict=True))
        pen.line(points, colour, 2)
        pen.circle(points[abs(steps[order] - moment).argmin()], 3, colour)
    return plot


def _page(caption: str, views: list[PIL.Image.Image], plots: list[PIL.Image.Image], width: int) -> PIL.Image.Image:
    lines = textwrap.wrap(caption, width // 7, max_lines=3)
    top = len(lines) * _LINE + _MARGIN
    bottom = top + _CAMERA_HEIGHT if views else top
    page = PIL.Image.new("RGB", (width, bottom + _PLOT_HEIGHT * len(plots)), "white")
    ImageDraw.Draw(page).text((_MARGIN, 2), "\n".join(lines), "black", ImageFont.load_default(13), spacing=2)
    for view, left in zip(views, np.cumsum([0, *(view.width for view in views)]).tolist(), strict=False):
        page.paste(view, (left, top))
    for plot in plots:
        page.paste(plot, (0, bottom))
    return page
