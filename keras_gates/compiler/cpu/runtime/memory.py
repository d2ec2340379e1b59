"""Aligned memory that is recycled, for native code and for arrays alike.

Touching fresh pages costs more than the kernels' own writes to them, so a large block that is given
back waits in a table. A thread owns a block once it has swapped it out of there: no lock is needed.
"""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

import numpy as np

from keras_gates.compiler.cpu.codegen.ir import Array, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.runtime import native
from keras_gates.compiler.cpu.runtime.native import C_LIBRARY, CFunction, Struct, Word

ALIGNMENT = 64
_SMALLEST_POOLED = 1 << 16
_SMALLEST_IN_HUGE_PAGES = 1 << 22  # as in NumPy
_MOST_IDLE_BLOCKS = 32
_MOST_IDLE_BYTES = 1 << 30

_idle = native.for_good((Word * _MOST_IDLE_BLOCKS)())  # addresses, or 0
_evictions = native.for_good((Word * 1)())


class _Header(ctypes.Structure):
    """It lies just before its block."""

    _fields_ = native.words("allocation", "size")


def empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An array that a framework can adopt without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= _SMALLEST_POOLED:
        return np.ndarray(shape, dtype, np.asarray(_Lease(size)))
    block = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)


class _Lease:
    """The owner of a block, for as long as any array or tensor views it."""

    address = 0

    def __init__(self, size: int) -> None:
        take, self.give_back = _functions()
        self.address = take(size)
        if not self.address:
            raise MemoryError(f"Unable to allocate {size:,} bytes.")
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }

    def __del__(self) -> None:
        if self.address:
            self.give_back(self.address)


@functools.cache
def _functions() -> tuple[Callable[[int], int], Callable[[int], int]]:
    return native.compiled(emit_take, 1), native.compiled(emit_give_back, 1)


def emit_take(target: Target) -> CFunction:
    """take(size): the address of a block, or 0 if memory has run out."""
    code = CFunction("take", target, 1)
    (size,), block = code.parameters, code.result
    with code.when(size >= _SMALLEST_POOLED):
        with code.search(_idle, block) as slot:
            found = code.pointer(slot).exchange(0, 0)
            with code.when(found > 0):
                fits = (size <= _header(found).size) & (_header(found).size <= size * 2)
                block.value = fits.pick(found, 0)
                with code.when(~fits):
                    _free(code, _swap(code.pointer(slot), found))
        with code.when(block.value.equals(0)):
            _trim(code, _MOST_IDLE_BYTES - size)
    with code.when(block.value.equals(0)):
        # Some slack, so that batches of slightly different lengths share blocks.
        block.value = _allocate(code, size + size // 8)
    return code


def emit_give_back(target: Target) -> CFunction:
    """give_back(block), which may be 0. If the table is full, its blocks make way in turn."""
    code = CFunction("give_back", target, 1)
    left, done = Variable(code.parameters[0]), Variable(code.index(0))
    with code.when(left.value > 0), code.when(_header(left.value).size >= _SMALLEST_POOLED):
        with code.search(_idle, done) as slot, code.when(code.pointer(slot).latest(0).equals(0)):
            done.value = slot
        with code.when(done.value.equals(0)):
            turn = code.pointer(code.word(_evictions)).increment(0) % _MOST_IDLE_BLOCKS
            done.value = (code.pointer(code.word(_idle)) + turn).address
        left.value = _swap(code.pointer(done.value), left.value)
    _free(code, left.value)
    return code


def ask_for_huge_pages(code: CFunction, start: Value, size: Value) -> None:
    """On Linux they make fresh memory several times cheaper to touch."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with code.when(size >= _SMALLEST_IN_HUGE_PAGES):
            page = (start + mmap.PAGESIZE) & -mmap.PAGESIZE
            code.invoke(C_LIBRARY.madvise, page, size - 2 * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def _trim(code: CFunction, most: Value) -> None:
    """Free the idle blocks that don't fit in `most` bytes."""
    room = Variable(most)
    with code.loop(_MOST_IDLE_BLOCKS) as n:
        slot = code.pointer(code.word(_idle)) + n
        block = Variable(slot.exchange(0, 0))
        with code.when(block.value > 0), code.when(_header(block.value).size <= room.value):
            room.value -= _header(block.value).size
            block.value = _swap(slot, block.value)
        _free(code, block.value)


def _allocate(code: CFunction, size: Value) -> Value:
    margin = ctypes.sizeof(_Header) + ALIGNMENT
    allocation, block = code.invoke(C_LIBRARY.malloc, size + margin), Variable(code.index(0))
    with code.when(allocation > 0):
        block.value = (allocation + margin) & -ALIGNMENT
        _header(block.value).allocation, _header(block.value).size = allocation, size
        ask_for_huge_pages(code, block.value, size)
    return block.value


def _free(code: CFunction, block: Value) -> None:
    with code.when(block > 0):
        code.invoke(C_LIBRARY.free, _header(block).allocation)


def _header(block: Value) -> Struct:
    return Struct(_Header, block - ctypes.sizeof(_Header))


def _swap(slot: Array, block: Value) -> Value:
    """Put a block in a slot. Returns the one that another thread may have put there meanwhile."""
    return Value(slot.code, slot.code.builder.atomic_rmw("xchg", slot.raw, block.raw, "seq_cst"))
