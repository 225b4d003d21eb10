"""What this process and all below it use together. Linux only."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_IN_MEMORY = "/memfd:"


def summed(measure: Callable[[psutil.Process], int]) -> int:
    """The sum of a measure over this process and its workers."""
    total, here = 0, psutil.Process()
    for process in (here, *here.children(recursive=True)):
        with suppress(psutil.Error, OSError):  # it has ended meanwhile
            total += measure(process)
    return total


def memory_bytes() -> int:
    """Their own pages and the memory that they share, each once. Files' pages can be dropped, so do not count."""
    shared: dict[int, int] = {}

    def own(process: psutil.Process) -> int:
        shared.update(_files_in_memory(process))
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))

    return summed(own) + sum(shared.values())


def processor_seconds() -> float:
    """The processor time of this process and its workers, ended ones included."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(recursive=True)))


def unique_bytes(process: psutil.Process) -> int:
    """The USS of a process, less the memory through which it hands batches over."""
    maps = (each for each in process.memory_maps() if not each.path.startswith(_IN_MEMORY))
    return sum(each.private_clean + each.private_dirty for each in maps)


def blocking_faults(process: psutil.Process) -> int:
    """The major page faults of a process and of its children that have ended."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[9]) + int(fields[10])


def _files_in_memory(process: psutil.Process) -> dict[int, int]:
    """The bytes of each of its files in memory, by inode."""
    sizes = {}
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):  # it has been closed meanwhile
            if os.readlink(link).startswith(_IN_MEMORY):
                status = link.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sizes
