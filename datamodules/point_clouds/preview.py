"""Pictures of points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from feedline.datamodules.point_clouds.colours import label_colours, stored_colours, with_legend
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Image, Media, PointCloud
from feedline.previews.sheets import MOST_SHOWN, contact_sheet
from feedline.previews.views import AXES_WITH_UP_LAST, MOST_CLOUDS, project

_SIDE, _LARGE_SIDE = 160, 480
_MANY_POINTS = 4096
_FAR, _NEAR = np.array([185, 205, 235]), np.array([15, 55, 140])
_DOT = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def render_points(points: Any, up: str, colours: np.ndarray | None = None) -> np.ndarray:
    """uint8 [3, side, side]. Nearer points are darker."""
    side = _LARGE_SIDE if len(points) >= _MANY_POINTS else _SIDE
    picture, seen = np.full((side, side, 3), 255, np.uint8), project(points, up)
    order = np.flatnonzero(np.isfinite(seen).all(1))
    if len(order):
        order = order[np.argsort(seen[order, 2])]
        seen = seen[order]
        low, extent = seen.min(0), np.ptp(seen, axis=0)
        places = (seen[:, :2] - low[:2] - extent[:2] / 2) * (side - 12) / (extent[:2].max() or 1) + side / 2
        columns, rows = (places.astype(np.int64)[:, None] + _DOT).reshape(-1, 2).T
        nearness = (seen[:, 2:] - low[2]) / (extent[2] or 1)
        far, near = (_FAR, _NEAR) if colours is None else (colours[order] * 0.8 + 50, colours[order])
        picture[rows, columns] = np.repeat(far + nearness * (near - far), len(_DOT), axis=0)
    return picture.transpose(2, 0, 1)


def preview_clouds(batch: Any, up: str | None, classes: Vocabulary, features: Sequence[str]) -> dict[str, Media] | None:
    """A sheet, and the first clouds in 3D. Where `up` is unknown, the sheet has a row for each axis.

    Points are coloured by label, or else as stored. Where they have both, the sheet "colours" shows the stored ones.
    """
    points = batch.get("points") if isinstance(batch, dict) else None
    if not isinstance(points, torch.Tensor) or points.shape[2:] != (3,):
        return None
    points, labels = points[: MOST_SHOWN if up else MOST_SHOWN // 2].detach().cpu().float(), batch.get("label")
    has_classes = isinstance(labels, torch.Tensor) and labels.ndim == 1
    titles = list(
        map(classes.name_of, batch["label"].tolist()) if has_classes else batch.get("name", range(len(points)))
    )
    shown = [(number, axis) for axis in up or "xyz" for number in range(min(len(points), len(titles)))]
    captions = [titles[number] if up else f"up={axis}: {titles[number]}" for number, axis in shown]

    def sheet(colours: np.ndarray | None) -> Image:
        pictures = [render_points(points[at], axis, None if colours is None else colours[at]) for at, axis in shown]
        columns = 4 if up and points.shape[1] >= _MANY_POINTS else 8
        return contact_sheet(pictures, captions, columns=min(len(points), columns))

    stored, point_labels = _for_each_point(batch, "features", 3), _for_each_point(batch, "point_label", 2)
    colours = None if stored is None else stored_colours(stored[: len(points)], features)
    media: dict[str, Media] = {}
    if point_labels is None:
        media["image"] = sheet(colours)
    else:
        numbers, places = np.unique(point_labels[: len(points)].astype(np.int64), return_inverse=True)
        legend = label_colours(numbers)
        by_label = np.array(list(legend.values()), np.uint8)[places].reshape(points.shape)
        media["image"] = with_legend(sheet(by_label), legend)
        if colours is not None:
            media["colours"] = sheet(colours)
        colours = by_label
    for number, cloud in enumerate(points[:MOST_CLOUDS]):
        coloured: dict[str, Any] = {} if colours is None else {"colors": colours[number]}
        media[f"cloud_{number}"] = PointCloud(
            cloud[:, AXES_WITH_UP_LAST[up or "z"]], caption=titles[number], **coloured
        )
    return media


def _for_each_point(batch: dict[str, Any], key: str, dimensions: int) -> np.ndarray | None:
    """A key's value for each point, or None where a transform has made something else of it."""
    values = batch.get(key)
    if not isinstance(values, torch.Tensor) or values.ndim != dimensions:
        return None
    return values.detach().cpu().double().numpy() if values.shape[:2] == batch["points"].shape[:2] else None
