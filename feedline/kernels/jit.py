"""How Feedline compiles its kernels.

Never with fast-math, so that another device can match the results bit for bit, and never with
`parallel=True`, whose OpenMP layer kills forked workers.
"""

from collections.abc import Callable
from typing import Any

import numba


def jit(function: Callable[..., Any], *, nogil: bool = False, variant: str = "") -> Callable[..., Any]:
    """Compile `function` on its first call, and cache the machine code on disk.

    Args:
        nogil: Let other threads run meanwhile. For a few microseconds of work, handing the
            interpreter over costs more than it gains.
        variant: Names one specialisation of a closure. Each gets its own cache files, as
            processes that add different ones to a single numba index can overwrite each other's.
    """
    function.__qualname__ += variant
    options = {"nogil": nogil, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # numba found no writable cache folder
        return numba.njit(**options)(function)
