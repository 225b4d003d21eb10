"""One picture in the three types that transforms take: an [H, W, C] array, a Pillow image and a [C, H, W] tensor."""

from typing import Any

import numpy as np
import PIL.Image
import torch

from feedline.samples.stage import WrongResult


def as_array(picture: Any) -> np.ndarray:
    """[H, W, C]. It may be a view, or read-only."""
    if isinstance(picture, torch.Tensor) and picture.ndim in (2, 3):
        tensor = picture.as_subclass(torch.Tensor)
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
        return values.transpose(1, 2, 0) if values.ndim == 3 else values[..., None]
    if isinstance(picture, PIL.Image.Image) or (isinstance(picture, np.ndarray) and picture.ndim in (2, 3)):
        return np.atleast_3d(np.asarray(picture))
    found = f"a {type(picture).__name__}"
    if isinstance(picture, np.ndarray | torch.Tensor):
        found += f" of the shape {tuple(picture.shape)}"
    raise WrongResult(
        f"{found}. Return one Pillow image, [H, W, C] array or [C, H, W] tensor. For a function of the sample's dict, "
        "use feedline.WholeSample, and for several crops, views"
    )


def as_writable(picture: Any) -> np.ndarray:
    """[H, W, C], as OpenCV needs it."""
    return np.require(as_array(picture), requirements=["C", "W"])


def as_tensor(picture: Any) -> torch.Tensor:
    """[C, H, W]."""
    return torch.from_numpy(as_writable(picture)).permute(2, 0, 1)


def for_function(picture: Any) -> Any:
    """An array becomes a Pillow image, or a tensor if Pillow cannot hold it. Those two stay as they are."""
    if isinstance(picture, PIL.Image.Image | torch.Tensor):
        return picture
    pixels = as_array(picture)
    channels = pixels.shape[2]
    if pixels.dtype == np.uint8 and channels in (1, 3, 4):
        return PIL.Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    return as_tensor(pixels)
