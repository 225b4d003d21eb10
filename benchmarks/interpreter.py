"""The share of time for which this process's interpreter lock is held. It needs gcc and CPython 3.11's headers."""

import ctypes
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from benchmarks.harness import Pass

LOOKS = 4000

_PROBE = """
#define Py_BUILD_CORE
#include <Python.h>
#include <internal/pycore_runtime.h>

int times_held(int looks) {
    int held = 0;
    for (int look = 0; look < looks; look++) {
        usleep(400);
        held += _Py_atomic_load_relaxed(&_PyRuntime.ceval.gil.locked) > 0;
    }
    return held;
}
"""


def share_held(one_pass: Pass) -> float | None:
    """While passes are drained. None where the probe cannot be compiled."""
    probe = _compiled()
    if probe is None:
        return None
    with ThreadPoolExecutor(1) as watcher:
        held = watcher.submit(probe, LOOKS)  # ctypes lets go of the interpreter for the call
        while not held.done():
            for _ in one_pass():
                pass
    return held.result() / LOOKS


@cache
def _compiled() -> Callable[[int], int] | None:
    with tempfile.TemporaryDirectory() as folder:
        library, headers = str(Path(folder) / "probe.so"), sysconfig.get_paths()["include"]
        command = ["gcc", "-O2", "-shared", "-fPIC", f"-I{headers}", "-x", "c", "-", "-o", library]
        try:
            subprocess.run(command, input=_PROBE, text=True, check=True, capture_output=True)
            return ctypes.CDLL(library).times_held
        except (OSError, subprocess.CalledProcessError):
            return None
