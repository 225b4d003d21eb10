"""Processor instructions for kernels that write large batches."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BYTE, INDEX, FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()

PREFETCH_DISTANCE = 2048
"""How many bytes ahead a loop that goes through memory in order fetches. The processor's own prefetching stops at each
page."""


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, address: Any) -> Any:
        """A hint to the cache. It never faults, whatever the address."""

        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            pointer = builder.inttoptr(arguments[0], BYTE.as_pointer())
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, INDEX, INDEX, INDEX])
            for_reading, data_cache = INDEX(0), INDEX(1)
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [pointer, for_reading, INDEX(locality), data_cache])

        return types.void(types.int64), generate

    return prefetch


prefetch, prefetch_for_one_use = _prefetcher(3), _prefetcher(0)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Between addresses that do not overlap. Assigning a slice checks for that, and is slower."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointers = (builder.inttoptr(address, BYTE.as_pointer()) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def finish_stores(_: Any) -> Any:
    """Stores that bypass the cache reach other threads in no fixed order without a fence."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def store_past_cache(builder: Any, vector: Any, pointer: Any, alignment: int) -> None:
    store = builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=alignment)
    store.set_metadata("nontemporal", builder.module.add_metadata([INDEX(1)]))


def load_vector(builder: Any, address: Any, element: Any, count: int) -> Any:
    vector = ir.VectorType(element, count)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def pick_lanes(builder: Any, vector: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(INDEX, len(lanes))(list(lanes)))


def repeated(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INDEX(0))
    return pick_lanes(builder, single, [0] * count)


@intrinsic
def load_word(_: Any, array: Any, start: Any) -> Any:
    """Eight bytes of a contiguous array of bytes, as a big-endian uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(builder.load(_word_pointer(context, builder, signature, arguments), align=1))

    return types.uint64(array, types.int64), generate


@intrinsic
def store_word(_: Any, array: Any, start: Any, word: Any) -> Any:
    """The reverse of `load_word`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(builder.bswap(arguments[2]), _word_pointer(context, builder, signature, arguments), align=1)

    return types.void(array, types.int64, types.uint64), generate


def _word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """A pointer to eight bytes of an array. Under NUMBA_BOUNDSCHECK, both ends are checked as any index is."""
    array, start = context.make_array(signature.args[0])(context, builder, arguments[0]), arguments[1]
    if context.enable_boundscheck:
        for index in (start, builder.add(start, start.type(7))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [start]), ir.IntType(64).as_pointer())
