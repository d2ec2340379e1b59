"""The forward kernel: advances one shard's carry, and writes its outputs and residuals."""

from keras_gates.compiler.cpu.codegen.ir import Code, Value
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.context import KernelContext, Rows
from keras_gates.compiler.cpu.kernels.stage import emit_once, emit_stage
from keras_gates.compiler.cpu.program import LoweredForward


def emit_forward(forward: LoweredForward, target: Target) -> Code:
    code = Code("forward", target, forward.program.step.dtype)
    context = KernelContext(code, forward)
    with code.flushing_denormals():
        emit_once(code, forward.once)
        with code.loop(context.end, context.begin, context.chunk_steps) as first:
            stop = (first + context.chunk_steps).at_most(context.end)
            emit_stage(Rows(context, first, stop), forward.hoisted)
            with code.loop(stop, first) as step:
                _advance(context, forward, step, first)
    return code


def _advance(context: KernelContext, forward: LoweredForward, step: Value, first: Value) -> None:
    code, (old, new) = context.code, context.carry(step - context.begin)
    chunk = context.workspace("chunk").from_row(context.entries(first, step))
    emit_stage(Rows(context, step, None, {"chunk": chunk, "old": old, "new": new}), forward.step)
    with code.when(code.given("outputs")):
        for row, output, part in context.outputs(step):
            code.map(code.index(part.size), output, lambda v: v, new.row(row) + part.offset)
    # A row that is done must be right in both buffers, since it takes no further turns.
    context.copy_carry(old, new, context.continuing(step), context.active(step))
