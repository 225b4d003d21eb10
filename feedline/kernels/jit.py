"""How Feedline compiles its kernels.

Never with fast-math, so that another device can match the results bit for bit, and never with
`parallel=True`, whose OpenMP layer kills forked workers.
"""

from collections.abc import Callable
from typing import Any

import numba

from feedline.kernels.cache import keep_on_disk


def jit(function: Callable[..., Any], *, nogil: bool = False, variant: str = "") -> Callable[..., Any]:
    """Compile `function` on its first call, and cache the machine code on disk.

    Args:
        nogil: Let other threads run meanwhile. For a few microseconds of work, handing the
            interpreter over costs more than it gains.
        variant: Names one specialisation of a closure. numba derives symbols from the name, and those
            that different processes compiled and cached must not clash.
    """
    function.__qualname__ += variant
    kernel = numba.njit(nogil=nogil, error_model="numpy")(function)
    if not numba.config.DISABLE_JIT:
        keep_on_disk(kernel)
    return kernel
