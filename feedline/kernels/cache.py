"""Compiled kernels on disk, in a form that neither other jobs, a full disk nor damage can spoil.

numba's own files are numbered through an index, so two jobs that add to it at once can leave each other's machine
code under the wrong types. Here each specialisation has one self-contained file. This module holds all that Feedline
uses of numba's undocumented cache classes, and tests pin it.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_DIGEST_BYTES = 32


def keep_on_disk(kernel: Any) -> None:
    """Cache the kernel where numba would. With no writable folder, each process compiles it again."""
    with suppress(RuntimeError, OSError):
        kernel._cache = _KernelCache(kernel.py_func)


def describe_cache(kernel: Any) -> str:
    """Where a kernel that has run in this process is cached, in words."""
    if not isinstance(getattr(kernel, "_cache", None), _KernelCache):
        return "none, so each process compiles its kernels again. Set NUMBA_CACHE_DIR to a writable folder."
    return f"{kernel.stats.cache_path}, which {'held' if kernel.stats.cache_hits else 'did not hold'} that kernel"


class _KernelCache(FunctionCache):
    """Whatever goes wrong with the cache, compiling gives the same code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Kernels inline the intrinsics, so a change to those outdates them too.
        shared = Path(__file__).with_name("intrinsics.py").stat()
        stamp = self._impl.locator.get_source_stamp(), shared.st_mtime, shared.st_size
        self._cache_file = _KernelFiles(Path(self.cache_path, self._impl.filename_base), stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class _KernelFiles:
    """A file is a checksum and then the machine code. Damaged code would crash the process that loads it."""

    def __init__(self, stem: Path, stamp: Any) -> None:
        self._stem, self._stamp = stem, stamp

    def load(self, key: Any) -> Any:
        content = self._path(key).read_bytes()
        checksum, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return pickle.loads(code) if checksum == self._checksum(key, code) else None

    def save(self, key: Any, compiled: Any) -> None:
        code, path = dumps(compiled), self._path(key)
        draft = path.with_suffix(f".{uuid.uuid4().hex[:12]}")
        try:
            draft.write_bytes(self._checksum(key, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def flush(self) -> None:
        """Nothing to do: a stale file fails its checksum, and is then replaced."""

    def _path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(_spelled(key)).hexdigest()[:16]}.kernel")

    def _checksum(self, key: Any, code: bytes) -> bytes:
        return hashlib.sha256(_spelled((key, self._stamp)) + code).digest()


def _spelled(key: Any) -> bytes:
    """numba's key holds the argument types, the processor, and hashes of the function and its closure."""
    return repr((key, numba.__version__, llvmlite.__version__)).encode()
