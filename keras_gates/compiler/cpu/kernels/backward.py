"""The backward kernel: backpropagation through time for one shard, from its residuals.

The carry here is the gradient of the forward kernel's.
"""

import dataclasses
import itertools
import math
import operator

from keras_gates.compiler.cpu.codegen.ir import I8, Code, Value
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.codegen.vector_math import norm
from keras_gates.compiler.cpu.kernels.context import KernelContext, Row, Rows
from keras_gates.compiler.cpu.kernels.matmul import Matrix, multiply
from keras_gates.compiler.cpu.kernels.stage import emit_once, emit_stage
from keras_gates.compiler.cpu.layout import round_up
from keras_gates.compiler.cpu.program import LoweredBackward
from keras_gates.compiler.graph import Node


def emit_backward(backward: LoweredBackward, target: Target) -> Code:
    code = Code("backward", target, backward.program.step.dtype)
    context = KernelContext(code, backward)
    with code.flushing_denormals():
        emit_once(code, backward.once)
        with code.loop(context.end - context.begin, step=context.chunk_steps) as done:
            stop = context.end - done
            first = (stop - context.chunk_steps).at_least(context.begin)
            with code.loop(stop - first) as back:
                _step_back(context, backward, stop - 1 - back, first)
            chunk = Rows(context, first, stop)
            with code.when(code.given("d_input")):
                emit_stage(chunk, backward.d_input)
            with code.when(code.given("totals")):
                emit_stage(chunk, backward.operands)
                _accumulate(chunk, backward)
        with code.when(code.given("totals")):
            emit_once(code, backward.d_weights)
    return code


def _step_back(
    context: KernelContext, backward: LoweredBackward, step: Value, first: Value
) -> None:
    code, (old, new) = context.code, context.carry(context.end - 1 - step)
    chunk = context.workspace("chunk").from_row(context.entries(first, step))
    # No hardware prefetcher foresees that earlier steps are read next.
    upcoming = context.record((step - 2).at_least(context.begin))
    rows = Rows(context, step, None, {"chunk": chunk, "old": old, "new": new}, upcoming)

    home, _ = context.carry(code.index(0))  # where a row waits until its last step comes up
    context.copy_carry(old, home, context.continuing(step), rows.count)
    with code.when(code.given("outputs")):
        for index, output, part in context.outputs(step):
            seed = old.row(index) + part.offset
            code.map(code.index(part.size), seed, operator.add, seed, output)
    _restore(rows, backward)
    emit_stage(rows, backward.step)
    with code.when(code.given("norms")):
        for row in rows:
            _write_norms(row, backward)
    with code.when(code.given("cuts")):
        for row in rows:
            with code.when(code.array("cuts", I8)[context.source(row.row, step)] > 0):
                width = code.index(context.program.carry.width)
                code.map(width, row.start("new"), lambda: code.constant(0, code.vector))
    with code.when(step.equals(context.begin)):
        context.copy_carry(old, new, code.index(0), rows.count)


def _restore(rows: Rows, backward: LoweredBackward) -> None:
    """The old states that weren't recorded: the initial ones, or what the step before made."""
    context, code = rows.context, rows.context.code
    if not backward.restored:
        return
    with code.when(rows.first.equals(context.begin)):
        for row in rows:
            initial = Matrix.argument(code, "initial").row(row.index)
            for state, place in backward.restored.items():
                source = initial + context.program.old[state.label[1]].offset
                code.map(code.index(place.size), row[place], lambda v: v, source)
    with code.when(rows.first > context.begin):
        before = dataclasses.replace(rows, first=rows.first - 1, limit=rows.count, upcoming=None)
        emit_stage(before, backward.restore)


def _accumulate(chunk: Rows, backward: LoweredBackward) -> None:
    code, stages = chunk.context.code, backward.program.stages
    one = code.local_array(code.real, 1)
    one[0] = code.constant(1, code.real)

    def add_outer_products(total: Matrix, vectors: Matrix, height: int, gradient: Node) -> None:
        place = backward.given[gradient]
        shape = (height, round_up(place.size, code.lanes), chunk.count)
        multiply(total, total, vectors, chunk.matrix(place), shape, transpose_a=True)

    for n, (band, vector, gradient) in enumerate(stages.outers):
        vectors = chunk.matrix(backward.given[vector])
        add_outer_products(Matrix.argument(code, f"d_band{n}"), vectors, band.rows, gradient)
    for place, gradient in zip(backward.totals, stages.d_shared, strict=True):
        add_outer_products(chunk.matrix(place), Matrix(one, 0), 1, gradient)  # a plain sum


def _write_norms(row: Row, backward: LoweredBackward) -> None:
    """Of each state's gradient, and then of what the entry adds to the recurrent kernel's."""
    context, code, program = row.rows.context, row.rows.context.code, backward.program
    step = program.step
    parts = program.old[: len(step.new_states)]
    norms = code.array("norms") + context.source(row.row, row.step) * (len(parts) + 1)
    for index, part in enumerate(parts):
        norms[index] = norm(row[part], part.size)
    outers = sorted(
        (outer for outer in program.stages.outers if outer.band.weight == step.recurrent_kernel),
        key=lambda outer: outer.band.start,
    )
    if any(a.band.stop > b.band.start for a, b in itertools.pairwise(outers)):
        norms[len(parts)] = code.constant(math.nan, code.real)  # their sum's norm doesn't factorise
    elif outers := [outer for outer in outers if "state" in outer.vector.sources]:
        shares = code.local_array(code.real, len(outers))
        for index, outer in enumerate(outers):
            a, b = backward.given[outer.vector], backward.given[outer.gradient]
            shares[index] = norm(row[a], a.size) * norm(row[b], b.size)  # of their outer product
        norms[len(parts)] = norm(shares, len(outers)) if len(outers) > 1 else shares[0]
