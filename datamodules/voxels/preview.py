"""Pictures of cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw

from feedline.media import Media, PointCloud
from feedline.previews.sheets import MOST_SHOWN, contact_sheet
from feedline.previews.views import AXES_WITH_UP_LAST, MOST_CLOUDS, VIEW, project
from feedline.ragged import Ragged

GREY, ORANGE, BLUE = (190, 195, 205), (245, 140, 40), (70, 140, 230)

_SQUARE = np.array([[0.5, -0.5, -0.5], [0.5, 0.5, -0.5], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5]])
_FACES = [(np.roll(_SQUARE, axis, axis=1) @ VIEW[:2].T, shade) for axis, shade in enumerate((0.8, 0.62, 1.0))]


def render_cells(
    layers: Sequence[tuple[Any, tuple[int, int, int]]], *, size: int = 192, up: str = "y", frame: Any = None
) -> np.ndarray:
    """uint8 [3, size, size]: cells as shaded cubes.

    Args:
        layers: Pairs of [n, 3] cells and their colour. Where layers share a cell, the later shows.
        up: The axis that points up.
        frame: The cells to fit in the picture, so that several pictures share a scale. By default those drawn.
    """
    picture = PIL.Image.new("RGB", (size, size), "white")
    seen = [project(cells, up) for cells, _ in layers]
    colours = [colour for places, (_, colour) in zip(seen, layers, strict=True) for _ in places]
    places = np.concatenate(seen)
    if len(places):
        framed = (places if frame is None else project(frame, up))[:, :2]
        zoom = size / (np.ptp(framed, axis=0).max() + 2.5)
        centres = (places[:, :2] - (framed.min(0) + framed.max(0)) / 2) * zoom + size / 2
        pen = ImageDraw.Draw(picture)
        for cell in np.argsort(places[:, 2], kind="stable"):
            for corners, shade in _FACES:
                fill = tuple(int(value * shade) for value in colours[cell])
                pen.polygon((centres[cell] + corners * zoom).ravel().tolist(), fill)
    return np.asarray(picture).transpose(2, 0, 1)


def preview_shapes(batch: Any, up: str) -> dict[str, Media] | None:
    """Each state in orange on its target in grey, as a sheet and as point clouds."""
    if not isinstance(batch, dict) or not all(isinstance(batch.get(key), Ragged) for key in ("state", "target")):
        return None
    pairs = list(zip(batch["state"].to("cpu"), batch["target"].to("cpu"), strict=True))[:MOST_SHOWN]
    names = batch.get("name", range(len(pairs)))[: len(pairs)]
    pictures = [render_cells([(target, GREY), (state, ORANGE)], up=up) for state, target in pairs]
    media: dict[str, Media] = {"image": contact_sheet(pictures, names)}
    for number, (state, target) in enumerate(pairs[:MOST_CLOUDS]):
        cells, firsts = np.unique(torch.cat([state, target]).detach().numpy(), axis=0, return_index=True)
        colours = np.where((firsts < len(state))[:, None], ORANGE, GREY).astype(np.uint8)
        media[f"cloud_{number}"] = PointCloud(cells[:, AXES_WITH_UP_LAST[up]], colours, caption=names[number])
    return media
