"""Pictures of points."""

from colorsys import hsv_to_rgb
from typing import Any

import numpy as np
import torch

from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media, PointCloud
from feedline.previews.sheets import MOST_SHOWN, contact_sheet
from feedline.previews.views import AXES_WITH_UP_LAST, MOST_CLOUDS, project

_SIDE = 160
_FAR, _NEAR = np.array([185, 205, 235]), np.array([15, 55, 140])
_GOLDEN = 0.381966
_DOT = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def label_colours(labels: np.ndarray) -> np.ndarray:
    """uint8 [N, 3]. Neighbouring numbers get hues that are far apart, and negative ones grey."""
    numbers, places = np.unique(labels, return_inverse=True)
    colours = [hsv_to_rgb(number * _GOLDEN % 1, 0.9 if number >= 0 else 0, 0.8) for number in numbers.tolist()]
    return (255 * np.array(colours)).astype(np.uint8)[places]


def render_points(points: Any, up: str, colours: np.ndarray | None = None) -> np.ndarray:
    """uint8 [3, side, side]. Nearer points are darker."""
    picture, seen = np.full((_SIDE, _SIDE, 3), 255, np.uint8), project(points, up)
    order = np.flatnonzero(np.isfinite(seen).all(1))
    if len(order):
        order = order[np.argsort(seen[order, 2])]
        seen = seen[order]
        low, extent = seen.min(0), np.ptp(seen, axis=0)
        places = (seen[:, :2] - low[:2] - extent[:2] / 2) * (_SIDE - 12) / (extent[:2].max() or 1) + _SIDE / 2
        columns, rows = (places.astype(np.int64)[:, None] + _DOT).reshape(-1, 2).T
        nearness = (seen[:, 2:] - low[2]) / (extent[2] or 1)
        far, near = (_FAR, _NEAR) if colours is None else (colours[order] * 0.6 + 100, colours[order])
        picture[rows, columns] = np.repeat(far + nearness * (near - far), len(_DOT), axis=0)
    return picture.transpose(2, 0, 1)


def preview_clouds(batch: Any, up: str | None, classes: Vocabulary) -> dict[str, Media] | None:
    """A sheet, and the first clouds in 3D. Where `up` is unknown, the sheet has a row for each axis."""
    points = batch.get("points") if isinstance(batch, dict) else None
    if not isinstance(points, torch.Tensor) or points.shape[2:] != (3,):
        return None
    points, labels = points[: MOST_SHOWN if up else MOST_SHOWN // 2].detach().cpu().float(), batch.get("label")
    has_classes = isinstance(labels, torch.Tensor) and labels.ndim == 1
    titles = list(
        map(classes.name_of, batch["label"].tolist()) if has_classes else batch.get("name", range(len(points)))
    )
    colours = _colours(batch.get("point_label"), points)
    shown = [(number, axis) for axis in up or "xyz" for number in range(min(len(points), len(titles)))]
    pictures = [render_points(points[number], axis, colours[number]) for number, axis in shown]
    captions = [titles[number] if up else f"up={axis}: {titles[number]}" for number, axis in shown]
    media: dict[str, Media] = {"image": contact_sheet(pictures, captions, columns=min(len(points), 8))}
    for number, cloud in enumerate(points[:MOST_CLOUDS]):
        coloured: dict[str, Any] = {} if colours[number] is None else {"colors": colours[number]}
        media[f"cloud_{number}"] = PointCloud(
            cloud[:, AXES_WITH_UP_LAST[up or "z"]], caption=titles[number], **coloured
        )
    return media


def _colours(labels: Any, points: torch.Tensor) -> list[np.ndarray | None]:
    if not isinstance(labels, torch.Tensor) or labels.shape[1:] != points.shape[1:2]:
        return [None] * len(points)
    return [label_colours(own) for own in labels[: len(points)].detach().cpu().long().numpy()]
