"""Telling a user's code from the libraries that it calls, and what it names."""

import random
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch

GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]

_LIBRARIES = {
    *sys.stdlib_module_names,
    *("feedline", "torch", "torchvision", "torchaudio", "lightning", "timm", "transformers", "tokenizers"),
    *("albumentations", "albucore", "kornia", "pydantic", "PIL", "cv2", "skimage", "librosa", "soundfile"),
    *("numpy", "scipy", "numba", "einops", "pandas"),
}


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_known_library(module: str | None) -> bool:
    """Whether a module is a usual library, whose objects may hold a state but whose code need not be searched."""
    return package_of(module) in _LIBRARIES


def attributes_of(value: Any) -> dict[str, Any]:
    """The object's own dict, or an empty one. No code of the user's is run."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that code names, and its texts, which may be given to `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):
            yield constant
