"""Each step's program and kernels, built at their first use."""

import functools

from keras_gates.compiler.cpu.codegen.jit import Kernel
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.backward import emit_backward
from keras_gates.compiler.cpu.kernels.forward import emit_forward
from keras_gates.compiler.cpu.program import LoweredBackward, LoweredForward, Program
from keras_gates.compiler.step import Step

_STEPS = 256


@functools.lru_cache(_STEPS)
def program(step: Step, target: Target) -> Program:
    return Program(step, target.lanes(step.dtype))


@functools.lru_cache(_STEPS)
def forward(step: Step, target: Target, keeps_residuals: bool) -> tuple[LoweredForward, Kernel]:
    lowered = LoweredForward(program(step, target), keeps_residuals)
    return lowered, Kernel(emit_forward(lowered, target))


@functools.lru_cache(_STEPS)
def backward(step: Step, target: Target) -> tuple[LoweredBackward, Kernel]:
    lowered = LoweredBackward(program(step, target))
    return lowered, Kernel(emit_backward(lowered, target))
