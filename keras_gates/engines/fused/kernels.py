"""Compiled kernels, each built at its first use and kept for the life of the process."""

import functools

from keras_gates.engines.fused.backward import emit_backward
from keras_gates.engines.fused.forward import emit_forward
from keras_gates.engines.fused.jit import Kernel
from keras_gates.engines.fused.matmul import emit_matmul, emit_pack
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.target import Target


@functools.cache
def matmul(target: Target, dtype: str) -> Kernel:
    return Kernel(emit_matmul(target, dtype))


@functools.cache
def pack(target: Target, dtype: str) -> Kernel:
    return Kernel(emit_pack(target, dtype))


@functools.cache
def forward(program: Program, target: Target) -> Kernel:
    return Kernel(emit_forward(program, target))


@functools.cache
def backward(program: Program, target: Target) -> Kernel:
    return Kernel(emit_backward(program, target))
