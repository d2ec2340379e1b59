"""Arrays that TensorFlow can adopt without a copy, from memory that is recycled.

Touching fresh pages costs more than the kernels' own writes to them, so a large block returns to
a pool when the last array or tensor that views it is gone.
"""

import collections
import contextlib
import math

import numpy as np

ALIGNMENT = 64
_SMALLEST_POOLED = 1 << 16
_MOST_IDLE_BLOCKS = 32
_MOST_IDLE_BYTES = 1 << 30

# Blocks come back from any thread, even during a collection, so this is lock-free.
_idle: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_IDLE_BLOCKS)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class _Lease:
    """The owner of a block for as long as any view of it lives."""

    def __init__(self, block: np.ndarray) -> None:
        self.block, self.pool = block, _idle
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self.pool.append(self.block)


def _lease(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):  # another thread took the last block
        for _ in range(len(_idle)):
            block = _idle.pop()
            if size <= block.size <= 2 * size:
                return np.asarray(_Lease(block))
            _idle.appendleft(block)
        while sum(block.size for block in _idle.copy()) > _MOST_IDLE_BYTES - size:
            _idle.popleft()
    # Some slack, so that batches of slightly different lengths share blocks.
    return np.asarray(_Lease(np.empty(size + size // 8, np.uint8)))


def empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT
    block = np.empty(size, np.uint8) if size < _SMALLEST_POOLED else _lease(size)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)
