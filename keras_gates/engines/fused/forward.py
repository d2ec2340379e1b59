"""The forward kernel: advances one shard's states, writing outputs and history where asked."""

from keras_gates.compiler.cpu.codegen.ir import Code, Value
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.matmul import Matrix
from keras_gates.engines.fused.frame import Frame
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.vector_math import evaluate


def emit_forward(program: Program, target: Target) -> Code:
    code = Code("forward", target, program.dtype)
    frame = Frame(code, program)
    with code.flushing_denormals(), code.loop(frame.end, frame.begin, frame.chunk_steps) as first:
        stop = (first + frame.chunk_steps).at_most(frame.end)
        _project_inputs(frame, first, stop)
        with code.loop(stop, start=first) as step:
            slots = frame.matrix("slots").from_row(frame.entries(first, step))
            _add_recurrent_parts(frame, step, slots)
            with code.loop(frame.active(step)) as row:
                _update(frame, row, step, slots)
                with code.when(code.given("outputs")):
                    _write_output(frame, row, step)
    return code


def _project_inputs(frame: Frame, first: Value, stop: Value) -> None:
    inputs = frame.gather_inputs(first, stop)
    for index, product in enumerate(frame.program.input_products):
        frame.times_weights(
            frame.slots(frame.matrix("slots"), product),
            frame.slots(frame.repeated("bias"), product),
            frame.operand(inputs, product, frame.features),
            f"kernel{index}",
            (frame.entries(first, stop), frame.padded * product.count, frame.features),
        )


def _add_recurrent_parts(frame: Frame, step: Value, slots: Matrix) -> None:
    program, h = frame.program, frame.matrix("states")
    if program.recurrent_masks:
        with frame.code.loop(frame.active(step)) as row:
            frame.gather_state(row, h.row(row), frame.matrix("previous").row(row))
        h = frame.matrix("previous")
    for index, product in enumerate(program.recurrent_products):
        start = slots if product.slot < program.gates else frame.repeated("bias")
        frame.times_weights(
            frame.slots(slots, product),
            frame.slots(start, product),
            frame.operand(h, product, frame.units),
            f"recurrent_kernel{index}",
            (frame.active(step), frame.padded * product.count, frame.units),
        )


def _update(frame: Frame, row: Value, step: Value, slots: Matrix) -> None:
    code, program = frame.code, frame.program
    states, record = frame.matrix("states").row(row), frame.record(row, step)
    with code.loop(frame.padded, step=code.lanes) as unit:
        leaves = {
            "slot": frame.vectors(slots.row(row), unit, program.slots),
            "state": frame.vectors(states, unit, program.states),
            "unit": frame.vectors(code.array("unit_values"), unit, program.unit_values),
            "constant": frame.constants,
        }
        with code.when(code.given("history")):
            frame.store(record, unit, leaves["slot"] + leaves["state"][: program.recorded_states])
        frame.store(states, unit, evaluate(code, program.new_states, leaves))


def _write_output(frame: Frame, row: Value, step: Value) -> None:
    code, shown = frame.code, frame.program.outputs
    outputs = Matrix(code.array("outputs"), frame.units * len(shown))
    first, stop = frame.output_span(row, step)
    with code.loop(stop, start=first) as position:
        for index, part in enumerate(shown):
            state = frame.matrix("states").row(row) + frame.padded * part
            code.map(frame.units, outputs.row(position) + frame.units * index, lambda v: v, state)
