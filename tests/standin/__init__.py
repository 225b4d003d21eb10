"""A stand-in CUDA runtime with two pretend GPUs, so that the `cuda` tests run without a real one.

`runtime.cpp` replaces CUDA's calls, and torch's real CUDA build runs on it: its device checks, allocators, streams
and waits. `values.py` computes on the CPU what the kernels would have. `python tests/standin` starts a command on it.
"""

import ctypes
import os
from functools import cache

LIBRARY_VARIABLE = "FEEDLINE_STANDIN"
SHADOW_OFFSET = 1 << 37  # as in model.h
USUAL_CAPACITY = 8 << 30


def is_loaded():
    return LIBRARY_VARIABLE in os.environ


@cache
def runtime():
    library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.standin_access.argtypes = [pointer, number, pointer, size, number, ctypes.c_char_p]
    library.standin_set_capacity.argtypes = [size]
    library.standin_take_faults.restype = ctypes.c_char_p
    return library


@cache
def activate():
    """Give kernels their values on this thread. Each process that uses a GPU calls it, and a real GPU ignores it."""
    if is_loaded():
        from standin import values

        values.install()


def take_faults():
    """The races and other misuses since the last call."""
    return sorted(set(runtime().standin_take_faults().decode().splitlines())) if is_loaded() else []
