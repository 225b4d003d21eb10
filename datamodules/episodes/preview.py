"""Episodes as a video across cameras, and as a point cloud."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import ImageDraw

from feedline.media import Image, Media, PointCloud, Video, to_pillow
from feedline.ragged import Ragged

_MOST_EPISODES, _MOST_POINTS, _LEAST_SIDE = 4, 30_000, 128
_GREEN, _MAGENTA = (0, 255, 0), (255, 0, 255)


def preview_episodes(batch: Any, caption: Callable[[Any, int], str], *, unit_rgb: bool) -> dict[str, Media] | None:
    """A row of cameras for each episode, with a ring on the gripper. The cloud has it green, and its goal magenta."""
    if not isinstance(batch, dict) or not all(key in batch for key in ("rgbs", "pcds", "gripper", "action", "task")):
        return None
    episodes = [_steps(batch, "rgbs", number) for number in range(min(len(batch["task"]), _MOST_EPISODES))]
    colours = [steps[:, :, :3] if unit_rgb else steps[:, :, :3] / 2 + 0.5 for steps in episodes]
    strips = [
        np.array([[_marked(*view) for view in zip(*step, strict=True)] for step in zip(rgb, steps, strict=True)])
        for rgb, steps in zip(colours, episodes, strict=True)
    ]
    moments = np.arange(max(map(len, strips)))
    held = [strip[moments.clip(max=len(strip) - 1)] for strip in strips]
    captions = [caption(batch, number) for number in range(len(episodes))]
    video = Video(rearrange(held, "episode t camera h w c -> t c (episode h) (camera w)"), 2, "; ".join(captions))

    points, shades = (rearrange(each, "n c h w -> (n h w) c") for each in (_steps(batch, "pcds", 0)[0], colours[0][0]))
    kept = slice(None, None, 1 + len(points) // _MOST_POINTS)
    cross = torch.linspace(-0.03, 0.03, 20)[:, None, None] * torch.eye(3)
    markers = [_steps(batch, key, 0)[0, :3] + cross.reshape(-1, 3) for key in ("gripper", "action")]
    tints = [torch.tensor(tint).expand(len(markers[0]), 3) / 255 for tint in (_GREEN, _MAGENTA)]
    cloud = PointCloud(torch.cat([points[kept], *markers]), torch.cat([shades[kept], *tints]), captions[0])
    return {"video": video, "cloud": cloud}


def caption_of(datasets: list[Any], texts: Mapping[str, Sequence[str]], batch: Any, sample: int) -> str:
    """The task, and the instruction that was drawn for this sample: its words if they are known, else its number."""
    if "instr" not in batch or "variation" not in batch:
        return batch["task"][sample]
    taskvar = f"{batch['task'][sample]}+{int(batch['variation'][sample])}"
    embedding = batch["instr"][sample].float().numpy(force=True)
    for dataset in datasets:
        episode = next((number for number, each in enumerate(dataset.found) if each.taskvar == taskvar), None)
        if episode is None or not dataset.instructions:
            return taskvar
        number = dataset.instructions.phrasing_of(episode, embedding)
        if number is not None:
            own = texts.get(taskvar, ())
            return f"{taskvar}: {own[number] if number < len(own) else f'phrasing {number}'}"
    return taskvar


def _steps(batch: dict[str, Any], key: str, number: int) -> torch.Tensor:
    steps = batch[key][number].detach().float().cpu()
    padded = not isinstance(batch[key], Ragged) and "padding_mask" in batch
    return steps[batch["padding_mask"][number].cpu()] if padded else steps


def _marked(colours: torch.Tensor, channels: torch.Tensor) -> np.ndarray:
    zoom = -(-_LEAST_SIDE // max(colours.shape))
    picture = to_pillow(Image(colours).pixels.repeat(zoom, 1).repeat(zoom, 2))
    if len(channels) > 3 and channels[3].any():
        row, column = divmod(int(channels[3].argmax()), channels.shape[2])
        ImageDraw.Draw(picture).circle(((column + 0.5) * zoom, (row + 0.5) * zoom), 6, outline=_GREEN, width=2)
    return np.asarray(picture)
