"""Compiled routines as a differentiable function of the backend's tensors.

Each backend has a module with `apply`, `objection` and `thread_limit`.
"""

import functools
import importlib
import types
from typing import TYPE_CHECKING, Protocol

import keras

from keras_gates.framework import backends
from keras_gates.framework.private import Tensor

if TYPE_CHECKING:  # the runtime loads LLVM, which a program that fuses nothing can do without
    from keras_gates.compiler.cpu.runtime.routine import Routine

BACKENDS = ("tensorflow", "jax", "torch")


class Function(Protocol):
    """A function of `primals`, which have gradients, and of `fixed` tensors, which have none.

    The primals and all results have one dtype. A fixed tensor has that dtype too, or is bool.
    """

    def forward(self, keep_residuals: bool) -> "Routine":
        """From [*primals, *fixed] to [*outputs, residuals]. Residuals not kept are empty."""

    def backward(self, wanted: tuple[bool, ...]) -> "Routine":
        """From [*primals, *fixed, residuals, *cotangents] to the gradients of the wanted primals.

        At least one primal is wanted, the residuals were kept, and every output has a cotangent.
        """

    def reference(self, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
        """The outputs in `keras.ops`, for forward mode, higher orders and exports.

        It may be called after the layer's call has returned, so it must read no other tensor.
        """


@backends.uncompiled
def apply(function: Function, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
    """The function's outputs."""
    return _binding().apply(function, primals, fixed)


@backends.uncompiled
def objection(primals: list[Tensor], training: bool) -> str | None:
    """Why the call or trace in progress can't hold a routine of these tensors."""
    return _binding().objection(primals, training)


def thread_count() -> int:
    """How many threads a routine may use, within the limit that the backend was given."""
    from keras_gates.compiler.cpu.runtime import threads

    return threads.allowance(_binding().thread_limit())


@functools.cache
def _binding() -> types.ModuleType:
    return importlib.import_module(f"{__name__}.{keras.backend.backend()}")
