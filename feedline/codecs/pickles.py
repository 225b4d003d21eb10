"""Unpickling that builds plain values and runs no code from the file."""

import io
import pickle
import pickletools
from collections.abc import Mapping
from typing import Any

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import DecodeError

MOST_TUPLE_DEPTH = 64


def load_plain(data: Encoded) -> Any:
    """Numbers, strings, bytes and containers of them. Python 2's strings come as bytes."""
    return load_allowed(io.BytesIO(data), {})


def load_allowed(stream: io.BytesIO, allowed: Mapping[str, Any]) -> Any:
    """The next pickle of a stream. A persistent id comes out as itself.

    Args:
        allowed: What to put in place of each "module.name" that the pickle may use.

    Raises:
        DecodeError: The pickle is damaged, or names anything else.
    """
    # A pickle is a program, so a damaged one can make the unpickler, and what it may call, raise anything.
    with parsing("a cut or damaged pickle"):
        start = stream.tell()
        _check_structure(stream)
        stream.seek(start)
        return _Unpickler(stream, {"_codecs.encode": _protocol_2_bytes, **allowed}).load()


class UnsafePickleError(DecodeError):
    """The pickle may be sound, but is not one that Feedline loads."""


class _Unpickler(pickle.Unpickler):
    """An unpickler that knows only the allowed names."""

    def __init__(self, stream: io.BytesIO, allowed: Mapping[str, Any]) -> None:
        super().__init__(stream, encoding="bytes")
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        found = self._allowed.get(f"{module}.{name}")
        if found is None:
            raise UnsafePickleError(
                f"a pickle that names {module[:100]}.{name[:100]}, and could run code. Only plain values and these "
                f"are unpickled: {', '.join(self._allowed)}"
            )
        return _Sealed(found) if callable(found) else found

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


class _Sealed:
    """A pickle can set attributes on whatever it names, which would outlast it on a function or class."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: Any) -> None:
        raise UnsafePickleError("a pickle that changes a function")


def _check_structure(stream: io.BytesIO) -> None:
    """The unpickler trusts declared lengths and memo numbers with memory, and hashes tuples by recursion."""
    plain, mark = (0, 1), (0, 0)  # the depth of nested tuples, and their items counting repeats
    stack: list[tuple[int, int]] = []
    memo: dict[int, tuple[int, int]] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
            number = len(memo) if argument is None else argument
            if number > stream.tell():
                raise ValueError(f"the memo number {number}")
            memo[number] = stack[-1]
        elif opcode.name == "DUP" or opcode.name.endswith("GET"):
            stack.append(stack[-1] if argument is None else memo[argument])
        elif opcode.name == "MARK":
            stack.append(mark)
        else:
            before, taken = opcode.stack_before, []
            if pickletools.markobject in before:
                taken = list(iter(stack.pop, mark))
                before = before[: before.index(pickletools.markobject)]
            taken += [stack.pop() for _ in before]
            depth, items = max((each[0] for each in taken), default=0), sum(each[1] for each in taken)
            if depth > MOST_TUPLE_DEPTH or items > MOST_TUPLE_DEPTH * (stream.tell() + 1):
                raise UnsafePickleError(
                    f"a pickle of tuples nested beyond the limit of {MOST_TUPLE_DEPTH} levels or repeats"
                )
            nests = "TUPLE" in opcode.name or opcode.name == "FROZENSET"
            # Appending to nothing, or setting no state, leaves the first operand as it is.
            kept = taken[-1] if taken and not nests else plain
            stack += [(depth + 1, items + 1) if nests else kept] * len(opcode.stack_after)


def _protocol_2_bytes(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise ValueError(f"bytes stored in the encoding {encoding!r}")
    return text.encode("latin1")
