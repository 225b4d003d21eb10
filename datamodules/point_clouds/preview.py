"""Pictures of points."""

from typing import Any

import numpy as np
import torch

from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media, PointCloud
from feedline.previews.sheets import MOST_SHOWN, contact_sheet
from feedline.previews.views import AXES_WITH_UP_LAST, MOST_CLOUDS, project

_SIDE = 160
_FAR, _NEAR = np.array([185, 205, 235]), np.array([15, 55, 140])
_DOT = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def render_points(points: Any, up: str) -> np.ndarray:
    """uint8 [3, side, side]. Nearer points are darker."""
    picture, seen = np.full((_SIDE, _SIDE, 3), 255, np.uint8), project(points, up)
    if len(seen := seen[np.isfinite(seen).all(1)]):
        seen = seen[np.argsort(seen[:, 2])]
        low, extent = seen.min(0), np.ptp(seen, axis=0)
        places = (seen[:, :2] - low[:2] - extent[:2] / 2) * (_SIDE - 12) / (extent[:2].max() or 1) + _SIDE / 2
        columns, rows = (places.astype(np.int64)[:, None] + _DOT).reshape(-1, 2).T
        nearness = (seen[:, 2:] - low[2]) / (extent[2] or 1)
        picture[rows, columns] = np.repeat(_FAR + nearness * (_NEAR - _FAR), len(_DOT), axis=0)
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
    shown = [(cloud, axis, title) for axis in up or "xyz" for cloud, title in zip(points, titles, strict=False)]
    pictures = [render_points(cloud, axis) for cloud, axis, _ in shown]
    captions = [title if up else f"up={axis}: {title}" for _, axis, title in shown]
    media: dict[str, Media] = {"image": contact_sheet(pictures, captions, columns=min(len(points), 8))}
    for number, cloud in enumerate(points[:MOST_CLOUDS]):
        media[f"cloud_{number}"] = PointCloud(cloud[:, AXES_WITH_UP_LAST[up or "z"]], caption=titles[number])
    return media
