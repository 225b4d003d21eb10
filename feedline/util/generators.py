"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")


def capture(device: torch.device = _CPU) -> dict[str, Any]:
    """The generators' states, with that of `device`, in types that a weights-only checkpoint accepts."""
    name, key, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(key, np.int64)), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu" and hasattr(torch, device.type):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore(states: dict[str, Any], device: torch.device = _CPU) -> None:
    name, key, *rest = states["numpy"]
    np.random.set_state((name, key.numpy(), *rest))
    random.setstate(states["python"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    # NumPy and torch take 32 bits each, and would make the same numbers from the same bits.
    np.random.seed((seed >> 31 ^ 1) % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def borrowed(device: torch.device = _CPU, *, seed: int | None = None) -> Iterator[None]:
    """Leave the generators as they were found, and with `seed`, start the block from fixed states."""
    states = capture(device)
    try:
        if seed is not None:
            seed_cpu(seed)
            if device.type != "cpu":
                seeded = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(seeded, device)
        yield
    finally:
        restore(states, device)


def snapshot() -> dict[str, Any]:
    """Values that differ if a generator has been used in between, by what messages call it."""
    _, key, position, *_ = np.random.get_state()
    return {
        "random": random.getstate(),
        "numpy.random": (np.asarray(key).tobytes(), position),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }


def used_since(earlier: dict[str, Any]) -> list[str]:
    return [name for name, state in snapshot().items() if state != earlier[name]]
