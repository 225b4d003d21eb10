"""How many workers a rank can afford."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import psutil
from lightning.pytorch import Trainer

from feedline.sampling.ranks import current_ranks
from feedline.workers.pool import RESULTS_AHEAD

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MEMORY_SHARE, _BYTES_A_WORKER = 0.25, 2**27
"""What one loader's default workers may take of a rank's memory, and what each is taken to need beside its batches."""


def default_workers(trainer: Trainer | None) -> int:
    """This rank's cores, less one for the training loop."""
    cores = _usable_cores() // _ranks_on_host(trainer)
    is_slurm_task = "SLURM_STEP_ID" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ
    if is_slurm_task and int(os.environ.get("SLURM_NTASKS", 1)) > 1:  # its affinity may be its own share already
        cores = min(int(os.environ.get("SLURM_CPUS_PER_TASK", cores)), _usable_cores())
    return max(cores - 1, 1)


def memory_for_workers(trainer: Trainer | None) -> float:
    limits = [psutil.virtual_memory().total]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
            limits.append(int(Path(file).read_text()))
    return _MEMORY_SHARE * min(limits) / _ranks_on_host(trainer)


def workers_within(memory: float, batch_bytes: int) -> int:
    return max(int(memory // (_BYTES_A_WORKER + (RESULTS_AHEAD + 1) * batch_bytes)), 1)


@cache
def _usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    return joblib.cpu_count()


def _ranks_on_host(trainer: Trainer | None) -> int:
    ranks = trainer.num_devices if trainer else current_ranks(None).world_size
    return int(os.environ.get("LOCAL_WORLD_SIZE", ranks))  # from torchrun
