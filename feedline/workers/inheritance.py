"""What a forked worker must not share with the training process: open files, thread pools and garbage."""

import gc
import multiprocessing
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from threadpoolctl import ThreadpoolController

from feedline.workers.other_forks import own_fork

if sys.platform != "win32":
    import fcntl

_STANDARD_STREAMS = 3


@contextmanager
def starting_worker() -> Iterator[None]:
    """The block in which a worker is forked. No garbage is collected until the worker has set the parent's aside.

    A daemon may start workers too. `multiprocessing` forbids it for fear of orphans, and these end with their parent.
    """
    this_process = multiprocessing.current_process()
    was_daemon, was_collecting = this_process.daemon, gc.isenabled()
    this_process.daemon = False
    gc.disable()
    try:
        with own_fork(), _thread_pools().limit(limits=1):  # set in the worker, OpenBLAS would first start its threads
            yield
    finally:
        this_process.daemon = was_daemon
        if was_collecting:
            gc.enable()


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """A block in which the training process gives a worker's bits, as several threads round a sum differently.

    `torch.set_num_threads` would also empty the caches of a model that trains on the CPU.
    """
    torch.get_num_threads()  # whose first call on a thread sets OpenMP's limit
    with _thread_pools().limit(limits=1), in_plain_modes():
        yield


@contextmanager
def in_plain_modes() -> Iterator[None]:
    """Whatever modes of torch the loop happens to be in."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def keep_to_one_thread() -> None:
    """Limits a worker to one thread.

    The other cores have workers of their own, and a fork leaves the pools' threads behind.
    """
    torch.set_num_threads(1)
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"  # for when it is imported later
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


def open_descriptors() -> list[int]:
    with suppress(FileNotFoundError):
        return [number for number in map(int, os.listdir("/proc/self/fd")) if number >= _STANDARD_STREAMS]
    return []


def let_go_of(descriptors: list[int], *, keeps_pipes: bool) -> None:
    """Frees a worker of inherited files. They are replaced and not closed, as objects here still hold their numbers.

    A file that is read or locked is opened anew, so it has a position of its own, and its lock ends when the program
    closes it. A pipe that is written is dropped, so that its reader sees the end when the program closes it.
    """
    for number in descriptors:
        with suppress(OSError):  # it has been closed meanwhile, or cannot be opened again
            kind, flags = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL)
            access = flags & os.O_ACCMODE
            if stat.S_ISFIFO(kind) and access == os.O_WRONLY and not keeps_pipes:
                _replace(number, os.open(os.devnull, os.O_WRONLY))
            elif stat.S_ISREG(kind) and (access == os.O_RDONLY or _is_locked(number)):
                position = os.lseek(number, 0, os.SEEK_CUR)
                _replace(number, os.open(f"/proc/self/fd/{number}", flags & ~os.O_NOFOLLOW))
                os.lseek(number, position, os.SEEK_SET)


def _is_locked(descriptor: int) -> bool:
    return "FLOCK" in Path(f"/proc/self/fdinfo/{descriptor}").read_text()


def _replace(old: int, new: int) -> None:
    os.dup2(new, old, inheritable=os.get_inheritable(old))
    os.close(new)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
