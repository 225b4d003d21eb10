"""Sending media to the loggers, on the x axis of Lightning's own metrics."""

import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from feedline.lightning_internals import logging_step
from feedline.media import Audio, Image, Media, PointCloud, Table, Video
from feedline.previews.files import safe_name, save_media
from feedline.util.indices import evenly_spaced
from feedline.util.run_folder import run_folder


def publish_media(trainer: Trainer, media: Mapping[tuple[str, ...], list[Media]], step: int) -> None:
    """Sends media to W&B and TensorBoard, and to files unless W&B is the only logger. A key lists a name's parts."""
    named = {"/".join(map(safe_name, key)): items for key, items in media.items()}
    wandb_loggers = [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
    if not wandb_loggers or len(wandb_loggers) < len(trainer.loggers):
        for name, items in named.items():
            save_media(run_folder(trainer) / "media" / name, f"step_{step:08d}", items)
    for board in trainer.loggers:
        if isinstance(board, TensorBoardLogger):
            for name, items in named.items():
                for number, item in enumerate(items):
                    _to_board(board.experiment, f"{name}/{number}" if items[1:] else name, item, logging_step(trainer))
    for logger in wandb_loggers:
        with tempfile.TemporaryDirectory() as scratch:
            row: dict[str, Any] = {}
            for number, (name, items) in enumerate(named.items()):
                converted = [_for_wandb(item, Path(scratch, f"{number}_{n}"), step) for n, item in enumerate(items)]
                row[name] = converted[0] if len(converted) == 1 else converted
            logger.log_metrics(row, logging_step(trainer))


def _to_board(writer: Any, tag: str, item: Media, step: int) -> None:
    """A video becomes a sheet of its frames, as TensorBoard's writers need moviepy for more. Tables stay files."""
    if isinstance(item, Image):
        writer.add_image(tag, item.pixels, step)
    elif isinstance(item, Video):
        from torchvision.utils import make_grid  # takes a second

        writer.add_image(tag, make_grid(torch.from_numpy(item.frames[evenly_spaced(len(item.frames), 16)])), step)
    elif isinstance(item, Audio):
        writer.add_audio(tag, (item.samples.mean(axis=1) / 32767).clip(-1, 1), step, item.sample_rate)  # mono only
    elif isinstance(item, PointCloud):
        writer.add_mesh(tag, item.points[None], item.colors[None], global_step=step)
    if item.caption:
        writer.add_text(f"{tag}/caption", textwrap.indent(item.caption, "    "), step)  # indented, it is no Markdown


def _for_wandb(item: Media, stem: Path, step: int) -> Any:
    import wandb  # takes a second, which runs without it need not spend

    caption = f"step {step}: {item.caption}" if item.caption else f"step {step}"
    if isinstance(item, Table):
        return wandb.Table(columns=list(item.columns), data=item.rows, allow_mixed_types=True)
    if isinstance(item, PointCloud):
        return wandb.Object3D(np.hstack([item.points, item.colors]), caption=caption)
    # From a file, a video needs none of W&B's optional encoders.
    path = stem.with_suffix(item.suffix)
    item.save(path)
    if isinstance(item, Video):
        return wandb.Video(str(path), caption=caption, format="gif")
    if isinstance(item, Audio):
        return wandb.Audio(str(path), sample_rate=item.sample_rate, caption=caption)
    if isinstance(item, Image):
        return wandb.Image(str(path), caption=caption)
    raise TypeError(f"W&B has no type for {type(item).__name__}.")
