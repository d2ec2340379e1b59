"""What the runtime runs: a routine, which plans a command buffer for each set of input shapes."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import cachetools
import numpy as np

from keras_gates.compiler.cpu.runtime.commands import CommandBuffer, Shape
from keras_gates.compiler.locks import fork_safe_lock

Size = Any  # an int, or an integer scalar of a graph that learns its shapes only as it runs
Sizes = tuple[Size, ...]

_ROUTINES = 256  # whose plans, and so whose kernels, are kept
_PLAN_BYTES = 32 << 20  # batches that are padded to their longest example come in many shapes
_caching = fork_safe_lock()


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """What can be done with sizes beside `+`, `-`, `*`, `//`, `<` and `<=`."""

    maximum: Callable[[Size, Size], Size]
    where: Callable[[Size, Size, Size], Size]
    isqrt: Callable[[Size], Size]


INTEGERS = Arithmetic(max, lambda holds, a, b: a if holds else b, math.isqrt)


class Routine(Hashable, Protocol):
    """A pure function from arrays to arrays. Equal routines share their plans.

    One that has been put in a graph is kept for good, so it should hold only a description of the
    work: no kernels, tensors or layers.
    """

    def plan(self, shapes: Sequence[Shape]) -> CommandBuffer:
        """The finished commands for inputs of these shapes. Raises `InputError` for wrong ones.

        It may run on any thread, in the middle of a graph, so it must not call a framework.
        """

    def result_shapes(self, shapes: Sequence[Sizes], arithmetic: Arithmetic) -> list[Sizes]:
        """Exactly the shapes of the results of `plan(shapes)`, without compiling or checking.

        XLA allocates the results before the call, also in a graph that was traced without a batch
        size or a length. So any size may be a tensor: take widths from the routine, never branch
        on a size or divide by one that may be 0, and write a threshold or a square root with
        `arithmetic`. `plan` can use the same code, with `INTEGERS`.
        """


def planned(routine: Routine, shapes: tuple[Shape, ...]) -> CommandBuffer:
    """`routine.plan(shapes)`, cached."""
    with _caching:
        plans = _plans_of(routine)
        commands = plans.get(shapes)
    if commands is None:
        commands = routine.plan(shapes)
        with _caching, contextlib.suppress(ValueError):  # one too large to keep
            plans[shapes] = commands
    return commands


def run(routine: Routine, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return planned(routine, tuple([array.shape for array in arrays])).run(arrays)


@functools.lru_cache(_ROUTINES)
def _plans_of(routine: Routine) -> cachetools.LRUCache[tuple[Shape, ...], CommandBuffer]:
    return cachetools.LRUCache(_PLAN_BYTES, CommandBuffer.nbytes)
