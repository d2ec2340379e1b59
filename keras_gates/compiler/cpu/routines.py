"""A step's forward and backward passes over a batch, as routines that the runtime can run."""

import dataclasses
import functools
from collections.abc import Sequence

from keras_gates.compiler.cpu import cache
from keras_gates.compiler.cpu.planner import Planner
from keras_gates.compiler.cpu.residuals import residual_layout
from keras_gates.compiler.cpu.runtime.commands import CommandBuffer
from keras_gates.compiler.cpu.runtime.routine import Arithmetic, Sizes
from keras_gates.compiler.cpu.signature import Signature
from keras_gates.compiler.graph import Shape, in_order
from keras_gates.compiler.step import Step

# A kernel's arguments are limited in number, and the time to compile it grows with its ops.
_MOST_WEIGHTS, _MOST_OPS = 48, 2000


@functools.lru_cache(256)
def why_too_large(step: Step) -> str | None:
    nodes = in_order([*step.new_states, *step.outputs])
    products = sum(node.op == "product" for node in nodes)
    if max(len(step.weights), products) > _MOST_WEIGHTS or len(nodes) > _MOST_OPS:
        return f"the step has over {_MOST_WEIGHTS} weights or products, or over {_MOST_OPS:,} ops"
    return None


@dataclasses.dataclass(frozen=True)
class ForwardRoutine:
    """From the operands to the outputs, the final states and the residuals."""

    signature: Signature
    keeps_residuals: bool

    def plan(self, shapes: Sequence[Shape]) -> CommandBuffer:
        return Planner(self.signature, shapes).forward(self.keeps_residuals)

    def result_shapes(self, shapes: Sequence[Sizes], arithmetic: Arithmetic) -> list[Sizes]:
        signature, (batch, length, _) = self.signature, shapes[0]
        residuals: Sizes = (0, 0, 0)
        if self.keeps_residuals:
            program = cache.program(signature.step, signature.target)
            residuals = residual_layout(program, batch, length, arithmetic).shape
        return [*signature.output_shapes(batch, length), residuals]


@dataclasses.dataclass(frozen=True)
class BackwardRoutine:
    """From the operands, the residuals and the results' gradients to the wanted primals'."""

    signature: Signature
    wanted: tuple[bool, ...]

    def plan(self, shapes: Sequence[Shape]) -> CommandBuffer:
        return Planner(self.signature, shapes).backward(self.wanted)

    def result_shapes(self, shapes: Sequence[Sizes], arithmetic: Arithmetic) -> list[Sizes]:
        return [shape for shape, wanted in zip(shapes, self.wanted, strict=False) if wanted]
