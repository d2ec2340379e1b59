"""The backward kernel: backpropagation through time for one shard, from its recorded history.

The matrix "states" carries the states' gradients from step to step. A row of "slots" holds an
entry's gradients of its slots and then of its unit values.
"""

import operator

from keras_gates.compiler.cpu.codegen.ir import I8, Array, Code, Value
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.matmul import Matrix, multiply
from keras_gates.engines.fused.frame import Frame
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.vector_math import evaluate, norm


def emit_backward(program: Program, target: Target) -> Code:
    code = Code("backward", target, program.dtype)
    frame = Frame(code, program)
    steps = frame.end - frame.begin
    with code.flushing_denormals(), code.loop(steps, step=frame.chunk_steps) as done:
        stop = frame.end - done
        first = (stop - frame.chunk_steps).at_least(frame.begin)
        with code.loop(stop - first) as back:
            _step_back(frame, stop - 1 - back, first)
        with code.when(code.given("sums")):
            _accumulate_weight_gradients(frame, first, stop)
        with code.when(code.given("dx")):
            _write_input_gradients(frame, first, stop)
    return code


def _step_back(frame: Frame, step: Value, first: Value) -> None:
    code, program, entry = frame.code, frame.program, frame.entries(first, step)
    slots, previous = (frame.matrix(name).from_row(entry) for name in ("slots", "previous"))
    rows = frame.active(step)
    with code.when(code.given("outputs")), code.loop(rows) as row:
        _add_output_gradient(frame, row, step)
    with code.when(code.given("norms")), code.loop(rows) as row:
        _write_state_norms(frame, row, step)
    with code.loop(rows) as row:
        _pull_back(frame, row, step, slots.row(row))
        if program.recurrent_products:
            frame.gather_state(row, _old_state(frame, row, step), previous.row(row))
    if program.recurrent_products:
        with code.when(code.given("norms")), code.loop(rows) as row:
            _write_weight_norm(frame, row, step, slots.from_row(row), previous.from_row(row))
        _add_recurrent_gradient(frame, rows, slots)
    with code.when(code.given("cuts")), code.loop(rows) as row:
        with code.when(code.array("cuts", I8)[frame.source(row, step)] > 0):
            with code.loop(frame.padded * program.states, step=code.lanes) as unit:
                frame.matrix("states").row(row)[unit] = code.constant(0, code.vector)


def _old_state(frame: Frame, row: Value, step: Value) -> Array:
    """The first state as the step found it: recorded, or else worked out from the step before."""
    code, program = frame.code, frame.program
    if program.recorded_states:
        return frame.record(row, step) + frame.padded * program.slots
    h = frame.matrix("spare").row(row)
    with code.when(step.equals(frame.begin)):
        code.map(frame.units, h, lambda v: v, frame.matrix("initial").row(row))
    with code.when(step > frame.begin), code.loop(frame.padded, step=code.lanes) as unit:
        leaves = {
            "slot": frame.vectors(frame.record(row, step - 1), unit, program.slots),
            "unit": frame.vectors(code.array("unit_values"), unit, program.unit_values),
            "constant": frame.constants,
        }
        (h[unit],) = evaluate(code, program.new_states[:1], leaves)
    return h


def _add_output_gradient(frame: Frame, row: Value, step: Value) -> None:
    code, shown = frame.code, frame.program.outputs
    outputs = Matrix(code.array("outputs"), frame.units * len(shown))
    first, stop = frame.output_span(row, step)
    with code.loop(stop, start=first) as position:
        for index, part in enumerate(shown):
            state = frame.matrix("states").row(row) + frame.padded * part
            gradient = outputs.row(position) + frame.units * index
            code.map(frame.units, state, operator.add, state, gradient)


def _pull_back(frame: Frame, row: Value, step: Value, slots: Array) -> None:
    code, program = frame.code, frame.program
    states, record = frame.matrix("states").row(row), frame.record(row, step)
    earlier = frame.record(row, (step - 2).at_least(frame.begin))
    with code.loop(frame.padded, step=code.lanes) as unit:
        recorded = frame.vectors(record, unit, program.slots + program.recorded_states)
        for index in range(len(recorded)):  # no hardware prefetcher foresees earlier steps
            earlier.prefetch(frame.padded * index + unit)
        leaves = {
            "slot": recorded[: program.slots],
            "state": recorded[program.slots :],
            "unit": frame.vectors(code.array("unit_values"), unit, program.unit_values),
            "constant": frame.constants,
            "seed": frame.vectors(states, unit, program.states),
        }
        # Padding lanes may hold 0/0, which even a weight of 0 would carry into the products.
        real = code.lanes_below(frame.units - unit)
        gradients = [real.pick(g, 0) for g in evaluate(code, program.pullback(), leaves)]
        frame.store(slots, unit, gradients[: -program.states])
        frame.store(states, unit, gradients[-program.states :])


def _add_recurrent_gradient(frame: Frame, rows: Value, slots: Matrix) -> None:
    code, program, states = frame.code, frame.program, frame.matrix("states")
    for index, product in enumerate(program.recurrent_products):
        a, weights = frame.slots(slots, product), f"recurrent_kernel{index}"
        shape = (rows, frame.padded, frame.padded * product.count)
        if not program.recurrent_masks:
            frame.times_weights(states, states, a, weights, shape)
            continue
        spare = frame.matrix("spare")
        frame.times_weights(spare, frame.repeated("zeros"), a, weights, shape)
        with code.loop(rows) as row:
            mask = frame.dropout_mask("recurrent_masks", product.operand, row, frame.units)
            h = states.row(row)
            code.map(frame.units, h, lambda h, g, m: h + g * m, h, spare.row(row), mask)


def _accumulate_weight_gradients(frame: Frame, first: Value, stop: Value) -> None:
    code, program = frame.code, frame.program
    slots, entries = frame.matrix("slots"), frame.entries(first, stop)
    inputs = frame.gather_inputs(first, stop)
    for name, products, operands, width in (
        ("d_kernel", program.input_products, inputs, frame.features),
        ("d_recurrent_kernel", program.recurrent_products, frame.matrix("previous"), frame.units),
    ):
        for product in products:
            total = frame.matrix(name).from_column(frame.padded * product.gate)
            a, b = frame.operand(operands, product, width), frame.slots(slots, product)
            shape = (width, frame.padded * product.count, entries)
            multiply(total, total, a, b, shape, transpose_a=True)
    # The biases' and unit values' gradients are sums over the entries: a product with ones.
    one, sums = code.local_array(code.real, 1), frame.repeated("sums")
    one[0] = code.constant(1, code.real)
    shape = (code.index(1), frame.padded * (program.slots + program.unit_values), entries)
    multiply(sums, sums, Matrix(one, 0), slots, shape, transpose_a=True)


def _write_input_gradients(frame: Frame, first: Value, stop: Value) -> None:
    code, program, spare = frame.code, frame.program, frame.matrix("spare")
    for index, product in enumerate(program.input_products):
        a = frame.slots(frame.matrix("slots"), product)
        width, depth = frame.whole(frame.features), frame.padded * product.count
        shape = (frame.entries(first, stop), width, depth)
        frame.times_weights(spare, frame.repeated("zeros"), a, f"kernel{index}", shape)
        with code.loop(stop, start=first) as step, code.loop(frame.active(step)) as row:
            dx = code.array("dx") + frame.source(row, step) * frame.features
            share = spare.row(frame.entries(first, step) + row)
            if program.input_masks:
                mask = frame.dropout_mask("input_masks", product.operand, row, frame.features)
                code.map(frame.features, share, operator.mul, share, mask)
            if index:
                code.map(frame.features, dx, operator.add, dx, share)
            else:
                code.map(frame.features, dx, lambda v: v, share)


def _norms(frame: Frame, row: Value, step: Value) -> Array:
    return frame.code.array("norms") + frame.source(row, step) * (frame.program.states + 1)


def _write_state_norms(frame: Frame, row: Value, step: Value) -> None:
    norms, states = _norms(frame, row, step), frame.matrix("states").row(row)
    for part in range(frame.program.states):
        norms[part] = norm(frame.code, frame.padded, (states + frame.padded * part).vector)


def _write_weight_norm(
    frame: Frame, row: Value, step: Value, slots: Matrix, previous: Matrix
) -> None:
    """The entry adds outer products to the recurrent kernel's gradient; their norms factorise."""
    code, products = frame.code, frame.program.recurrent_products
    shares = [
        norm(code, frame.padded, frame.operand(previous, product, frame.units).data.vector)
        * norm(code, frame.padded * product.count, frame.slots(slots, product).data.vector)
        for product in products
    ]
    if len(shares) > 1:
        count = frame.whole(code.index(len(shares)))
        packed = code.local_array(code.real, len(shares) + code.lanes)
        packed[len(shares)] = code.constant(0, code.vector)
        for index, share in enumerate(shares):
            packed[index] = share
        shares = [norm(code, count, packed.vector)]
    _norms(frame, row, step)[frame.program.states] = shares[0]
