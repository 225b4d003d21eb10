"""Choosing which splits are kept in device memory."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info

from feedline.datasets.device_builder import DeviceBuilder, NotFlatError
from feedline.delivery.device import Device
from feedline.errors import amount

WATCHED_STEPS = 4
"""The steps for which batches stream first, under "auto". By then the optimizer's state and the peak have shown."""

MOST_SHARE = 0.9
"""The share of free memory that may be taken, under True."""
AUTO_SHARE, AUTO_MARGIN = 0.5, 0.1
"""Under "auto": the share of what the peak leaves that may be taken, and the share of the device that stays free."""

_LEAST_MARGIN = 2**26  # torch's allocator takes memory in pieces of up to 20 MiB for small tensors
_BUILDS_ALIVE = 2  # one is built while the model still holds a batch of the one before
_GROUP_SHARE = 0.25  # of the rest of the budget, so that later splits get some


class Held(NamedTuple):
    """A split that is kept on a device."""

    builder: DeviceBuilder
    working_bytes: int

    @property
    def size(self) -> int:
        return self.builder.resident_bytes() + self.working_bytes


@dataclass(eq=False)
class Residency:
    """The splits that are kept on each device, and the memory that is left for more."""

    choices: dict[str, str] = field(default_factory=dict)
    """What was chosen for each split, and why."""
    training_has_chosen: bool = False
    _first_step: int | None = None
    _held: dict[tuple[str, torch.device], Held | None] = field(default_factory=dict)
    _budgets: dict[torch.device, tuple[float, int]] = field(default_factory=dict)
    _watched: set[torch.device] = field(default_factory=set)

    def steps_watched(self, global_step: int) -> int:
        """Counted here, as a Trainer may make new loaders for each epoch."""
        self._first_step = global_step if self._first_step is None else min(self._first_step, global_step)
        return global_step - self._first_step

    def is_decided(self, split: str, device: Device) -> bool:
        return (split, device.place) in self._held

    def builder_of(self, split: str, device: Device) -> DeviceBuilder | None:
        held = self._held.get((split, device.place))
        return held.builder if held else None

    def load(
        self, split: str, builder: DeviceBuilder, device: Device, *, required: bool, batch_size: int, workers: int
    ) -> str | None:
        """Keep the split on the device if it fits. Returns what stood in the way, if anything."""
        allowed, free = self._room(device, required=required)
        try:
            stored, per_sample = builder.resident_bytes(), _BUILDS_ALIVE * builder.working_bytes()
            needed = stored + batch_size * per_sample
            if needed > allowed:
                working = f", and {amount(needed - stored)} to build batches" if stored <= allowed else ""
                return (
                    f"it needs {amount(stored)}{working}, and may take {amount(max(allowed, 0))} of the "
                    f"{amount(free)} that {'are free' if required else 'the model leaves'}"
                )
            device.catch_up()
            device.aside(partial(builder.load, workers))
        except NotFlatError as error:
            return str(error)
        except torch.OutOfMemoryError:
            return f"its {amount(stored)} could not be allocated, although {amount(free)} were free"
        builder.samples_at_once = min(builder.samples_at_once, int(_GROUP_SHARE * (allowed - stored) / per_sample))
        self._held[split, device.place] = Held(builder, max(builder.samples_at_once, batch_size) * per_sample)
        self._announce(split, f"resident on {device.place}, in {amount(stored)}")
        return None

    def stream(self, split: str, device: Device, reason: str) -> None:
        self._held[split, device.place] = None
        self._announce(split, f"streamed to {device.place}, as {reason}")

    def release(self) -> None:
        self._held.clear()
        self._budgets.clear()
        self.training_has_chosen, self._first_step = False, None

    def advice(self) -> str | None:
        """What to add to an out-of-memory error, if any split is resident."""
        held = {key: each for key, each in self._held.items() if each}
        if not held:
            return None
        splits = " and ".join(f"'{split}' on {place}" for split, place in held)
        return (
            f"Feedline holds up to {amount(sum(each.size for each in held.values()))} of device memory, to keep "
            f"{splits} and build its batches. Set resident=False on the DataModule to stream the same batches "
            "instead. In a loop of your own, its teardown() releases the memory."
        )

    def advise_when_memory_runs_out(self, device: Device) -> None:
        """Logs that advice in a plain loop too, whose errors never pass through Feedline."""
        if device.place not in self._watched:
            self._watched.add(device.place)
            device.on_running_out(partial(_log_advice, weakref.ref(self)))

    def _room(self, device: Device, *, required: bool) -> tuple[float, int]:
        """The bytes that one more split may take, and those that they are a share of."""
        memory = device.memory()
        held = [each for (_, place), each in self._held.items() if each and place == device.place]
        taken = sum(each.size for each in held)
        if required:
            stored = sum(each.builder.resident_bytes() for each in held)
            return MOST_SHARE * (memory.free + stored) - taken, memory.free
        # The first reading is the only one without our own data in the peak. The model may have grown since.
        clear = memory.spare - max(AUTO_MARGIN * memory.total, _LEAST_MARGIN)
        budget, spare = self._budgets.setdefault(device.place, (min(AUTO_SHARE * memory.spare, clear), memory.spare))
        return min(budget - taken, clear), spare

    def _announce(self, split: str, choice: str) -> None:
        self.choices[split] = choice
        rank_zero_info(f"Feedline: '{split}' is {choice}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Residency, ()


def _log_advice(residency: Callable[[], Residency | None]) -> None:
    alive = residency()
    advice = alive.advice() if alive else None
    if advice:
        logging.getLogger("feedline").warning(advice)
