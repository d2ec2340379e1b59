"""The passes as routines. Every shape is checked here, before any pointer is taken."""

import dataclasses
from collections.abc import Sequence

from keras_gates.compiler.cpu.runtime.commands import CommandBuffer, Shape
from keras_gates.compiler.cpu.runtime.routine import INTEGERS, Arithmetic, Sizes
from keras_gates.engines.fused import passes
from keras_gates.engines.fused.passes import Pass, Plan, Shapes
from keras_gates.engines.fused.program import Program
from keras_gates.errors import InputError


@dataclasses.dataclass(frozen=True)
class Forward:
    settings: Plan
    names: tuple[str, ...]
    units: int
    keep: bool

    def result_shapes(self, shapes: Sequence[Sizes], arithmetic: Arithmetic) -> list[Sizes]:
        plan, program, (batch, length, _) = self.settings, self.settings.program, shapes[0]
        lanes, size = plan.target.lanes(program.dtype), 0
        if self.keep:
            padded = -(-self.units // lanes) * lanes
            record = (program.slots + program.recorded_states) * padded
            step = arithmetic.maximum(batch, 1) * record * (plan.target.vector_bytes // lanes)
            steps = arithmetic.maximum(passes.SEGMENT_BYTES // step, arithmetic.isqrt(length))
            checkpoints = -(-length // arithmetic.maximum(steps, 1)) * program.states * padded
            whole = length * step <= passes.HISTORY_BYTES
            size = batch * arithmetic.where(whole, length * record, checkpoints)
        outputs = [(batch, length, self.units * len(program.outputs))] * plan.sequences
        return [*outputs, (program.states, batch, self.units), (size,)]

    def plan(self, shapes: Sequence[Shape]) -> CommandBuffer:
        given = _checked(self.settings.program, dict(zip(self.names, shapes, strict=True)))
        names = ["outputs"] * self.settings.sequences + ["final", "history"]
        results = dict(zip(names, self.result_shapes(shapes, INTEGERS), strict=True))
        return Pass(self.settings, given, results).forward(self.keep)


@dataclasses.dataclass(frozen=True)
class Backward:
    forward: Forward
    wanted: tuple[bool, ...]

    def result_shapes(self, shapes: Sequence[Sizes], arithmetic: Arithmetic) -> list[Sizes]:
        return [shape for shape, wanted in zip(shapes, self.wanted, strict=False) if wanted]

    def plan(self, shapes: Sequence[Shape]) -> CommandBuffer:
        plan = self.forward.settings
        names = [*self.forward.names, "history", *["d_outputs"] * plan.sequences, "d_final"]
        given = _checked(plan.program, dict(zip(names, shapes, strict=True)))
        if given["history"] != self.forward.result_shapes(shapes, INTEGERS)[-1]:
            raise ValueError("The residuals are those of another call.")
        wanted = [name for name, wanted in zip(names, self.wanted, strict=False) if wanted]
        weights = ["kernel"] if set(wanted) - {"x", "states", "probe"} else []
        return Pass(plan, given, {f"d_{n}": given[n] for n in wanted}).backward(wanted + weights)


def _checked(program: Program, shapes: Shapes) -> Shapes:
    """The shapes, once each is exactly what the kernels will assume."""
    x, (features, columns) = shapes["x"], shapes["kernel"]
    if len(x) != 3 or x[1] == 0:
        raise InputError(
            "A recurrent layer needs input of shape (batch, time, features) with at least one "
            f"time step. Received shape {x}."
        )
    (batch, length, _), units = x, columns // program.gates
    if (rows := shapes["states"][1]) != batch:
        raise InputError(
            f"If this layer is stateful, every batch must have the batch size of {rows} that it "
            "was built for. Otherwise `initial_state` needs one row for each example. "
            f"Received a batch of {batch}, and states for {rows}."
        )
    expected = {
        "x": (batch, length, features),
        "probe": (batch, length, program.states + 1),
        "constants": (program.constants,),
        "mask": (batch, length),
        "cuts": (batch, length),
        "states": (program.states, batch, units),
        "kernel": (features, program.gates * units),
        "recurrent_kernel": (units, program.gates * units),
        "bias": (program.gates * units,),
        "recurrent_bias": (program.gates * units,),
        "unit_values": (program.unit_values, units),
        "input_masks": (program.input_masks, batch, features),
        "recurrent_masks": (program.recurrent_masks, batch, units),
        "d_final": (program.states, batch, units),
        "d_outputs": (batch, length, units * len(program.outputs)),
    }
    for name, shape in shapes.items():
        if shape != expected.get(name, shape):
            raise InputError(
                f"For input of shape {x}, a layer of {units} units built for {features} "
                f"features needs `{name}` of shape {expected[name]}. Received {shape}."
            )
    return shapes
