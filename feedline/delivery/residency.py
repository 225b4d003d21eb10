"""Choosing which splits are kept in device memory."""

from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from lightning.pytorch.utilities import rank_zero_info

from feedline.datasets.device_builder import DeviceBuilder, NotFlatError
from feedline.errors import ConfigError

AUTO_SHARE, MOST_SHARE = 0.25, 0.9
"""Of free memory, for all of a DataModule's splits together: under "auto", and under True."""


@dataclass
class Residency:
    choices: dict[str, str] = field(default_factory=dict)
    """What was chosen for each split, and why."""
    _loaded: dict[tuple[str, torch.device], DeviceBuilder | None] = field(default_factory=dict)

    def choose(
        self, split: str, builder: DeviceBuilder, *, required: bool, obstacle: str | None, workers: int
    ) -> DeviceBuilder | None:
        """A builder that holds the split, loaded on the first call. None if the split streams."""
        key = split, builder.device
        if key not in self._loaded:
            obstacle = obstacle or self._load(builder, MOST_SHARE if required else AUTO_SHARE, workers)
            if obstacle and required:
                raise ConfigError(
                    f"resident=True, but '{split}' cannot be kept on {builder.device}: {obstacle}. Set resident=False."
                )
            self._loaded[key] = None if obstacle else builder
            if obstacle:
                self.choices[split] = f"streamed to {builder.device}, as {obstacle}"
            else:
                self.choices[split] = f"resident on {builder.device}, in {_amount(builder.resident_bytes())}"
            rank_zero_info(f"Feedline: '{split}' is {self.choices[split]}.")
        return self._loaded[key]

    def release(self) -> None:
        self._loaded.clear()

    def _load(self, builder: DeviceBuilder, share: float, workers: int) -> str | None:
        """What stood in the way, if anything."""
        held = sum(each.resident_bytes() for each in self._loaded.values() if each and each.device == builder.device)
        free = free_bytes(builder.device)
        try:
            if (needed := builder.resident_bytes()) > (allowed := share * (free + held) - held):
                return (
                    f"it needs {_amount(needed)}, and may take {_amount(max(allowed, 0))} of the "
                    f"{_amount(free)} that are free"
                )
            builder.load(workers)
        except NotFlatError as error:
            return str(error)
        except torch.OutOfMemoryError:
            return f"its {_amount(needed)} could not be allocated, although {_amount(free)} were free"
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Residency, ()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _amount(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 5e4 else f"{size:,.0f} bytes"
