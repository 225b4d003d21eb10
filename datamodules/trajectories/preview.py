"""Windows as captioned videos: the cameras above a plot of the actions."""

import colorsys
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw, ImageFont

from feedline.datamodules.trajectories.dataset import BatchOptions
from feedline.datamodules.trajectories.formats.base import Key
from feedline.media import Image, Media, Video, as_text, to_pillow
from feedline.util.indices import evenly_spaced

_MOST_SAMPLES, _MOST_CAMERAS, _MOST_MOMENTS, _MOST_CURVES, _MOST_FPS = 4, 4, 48, 16, 10
_CAMERA_HEIGHT, _PLOT_HEIGHT, _LEAST_WIDTH, _LINE, _MARGIN = 144, 110, 300, 15, 6


def preview_windows(
    batch: Any, keys: Mapping[str, Key], options: BatchOptions, fps: float | None
) -> dict[str, Media] | None:
    """One video for each of the first samples. It plays through the steps of their windows."""
    if not isinstance(batch, dict) or not {"episode", "frame", "task"} <= batch.keys():
        return None
    present = [name for name in keys if isinstance(batch.get(name), torch.Tensor)]
    cameras = [name for name in present if keys[name].is_picture][:_MOST_CAMERAS]
    numbers = [name for name in present if keys[name].is_indexed]
    plotted = sorted(numbers, key=lambda name: ("action" not in name, name not in options.window, len(name)))[:1]
    steps = {name: np.array(options.window.get(name, (0,))) for name in [*cameras, *plotted]}
    if not steps or not all(_is_as_built(batch[name], keys[name], options.window.get(name)) for name in steps):
        return None
    moments = np.unique(np.concatenate(list(steps.values())))
    moments = moments[evenly_spaced(len(moments), _MOST_MOMENTS)]
    videos: dict[str, Media] = {}
    for sample in range(min(len(batch["task"]), _MOST_SAMPLES)):
        place = f"episode {int(batch['episode'][sample])}, frame {int(batch['frame'][sample])}"
        caption = " ".join(as_text(f"{place}: {batch['task'][sample]}").split()).removesuffix(":")
        own = {name: _stored_values(batch[name][sample], name, options) for name in steps}
        pages = []
        for moment in moments.tolist():
            views = [_camera(own[name][abs(steps[name] - moment).argmin()]) for name in cameras]
            width = max(sum(view.width for view in views), _LEAST_WIDTH)
            plots = [_plot(name, own[name], steps[name], moments, moment, width) for name in plotted]
            pages.append(np.asarray(_page(caption, views, plots, width)).transpose(2, 0, 1))
        videos[f"window_{sample}"] = Video(np.stack(pages), min(max(fps or _MOST_FPS, 1), _MOST_FPS), caption)
    return videos


def _is_as_built(values: torch.Tensor, key: Key, steps: tuple[int, ...] | None) -> bool:
    """A transform may have changed it."""
    has_steps = not steps or values.shape[1:2] == (len(steps),)
    return (
        has_steps and values.ndim == 1 + bool(steps) + len(key.shape) and (not key.is_picture or values.shape[-3] == 3)
    )


def _stored_values(values: torch.Tensor, name: str, options: BatchOptions) -> torch.Tensor:
    """[T, ...] in the stored units."""
    values = values.detach().cpu() if name in options.window else values.detach().cpu()[None]
    if name not in options.normalization.modes:
        return values
    shift, scale = map(torch.from_numpy, options.normalization.scaling(name))
    return values * scale + shift


def _camera(pixels: torch.Tensor) -> PIL.Image.Image:
    picture = to_pillow(Image(pixels).pixels)
    return picture.resize((max(picture.width * _CAMERA_HEIGHT // picture.height, 1), _CAMERA_HEIGHT))


def _plot(name: str, values: Any, steps: np.ndarray, moments: np.ndarray, moment: int, width: int) -> PIL.Image.Image:
    """A curve for each number on one shared scale, and a line at the moment."""
    order = np.argsort(steps)
    curves = np.nan_to_num(values.double().numpy().reshape(len(steps), -1)[order, :_MOST_CURVES].T, posinf=0, neginf=0)
    pen = ImageDraw.Draw(plot := PIL.Image.new("RGB", (width, _PLOT_HEIGHT), "white"))
    low, high = curves.min(), curves.max()
    title = f"{as_text(name)} from {low:.4g} to {high:.4g}, at step {moment:+d}"
    pen.text((_MARGIN, 0), title, "dimgray", ImageFont.load_default(12))
    across = np.interp([moment, *steps[order]], moments[[0, -1]] + [-0.25, 0.25], [_MARGIN, width - _MARGIN]).tolist()
    pen.line([(across[0], _LINE + 2), (across[0], _PLOT_HEIGHT)], "gray")
    for number, curve in enumerate(curves):
        down = _PLOT_HEIGHT - _MARGIN - (curve - low) / (high - low or 1) * (_PLOT_HEIGHT - _LINE - 2 * _MARGIN)
        colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(0.6 + number / len(curves), 0.9, 0.8))
        pen.line(points := list(zip(across[1:], down.tolist(), strict=True)), colour, 2)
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
