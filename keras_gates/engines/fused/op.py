"""A layer's call on the kernels, as a function that the bindings can differentiate."""

import dataclasses

from keras import ops

from keras_gates.cells.equations import Recurrence
from keras_gates.compiler.cpu.codegen import target
from keras_gates.engines import bindings, portable
from keras_gates.engines.fused.passes import Plan
from keras_gates.engines.fused.program import Program
from keras_gates.engines.fused.runner import Backward, Forward
from keras_gates.engines.scan import Result, Scan
from keras_gates.framework import backends
from keras_gates.framework.private import Tensor


@backends.uncompiled
def run(program: Program, recurrence: Recurrence, scan: Scan) -> Result:
    plan = Plan(
        program,
        target.host(),
        bindings.thread_count(),
        reverse=scan.reverse,
        sequences=scan.sequences,
        hold=not scan.zero_masked,
    )
    primals = {"x": scan.x, "states": ops.stack(scan.states), **recurrence.weights}
    if scan.probe is not None:
        primals["probe"] = scan.probe
    masks = {"input_masks": recurrence.input_masks, "recurrent_masks": recurrence.recurrent_masks}
    fixed = {name: ops.stack(group) for name, group in masks.items() if group}
    fixed |= {n: t for n, t in {"mask": scan.mask, "cuts": scan.cuts}.items() if t is not None}
    if program.constants:
        fixed["constants"] = ops.convert_to_tensor(program.constant_values, program.dtype)
    forward = Forward(plan, (*primals, *fixed), recurrence.cell.units, keep=True)
    function = _Function(
        forward,
        dataclasses.replace(
            recurrence,
            weights=dict.fromkeys(recurrence.weights),
            input_masks=[],
            recurrent_masks=[],
        ),
        dataclasses.replace(
            scan, x=None, states=[None] * len(scan.states), mask=None, cuts=None, probe=None
        ),
    )
    *outputs, stacked = bindings.apply(function, [*primals.values()], [*fixed.values()])
    states = ops.unstack(stacked, len(scan.states))
    last = recurrence.output(states)
    if scan.mask is not None:
        final = 0 if scan.reverse else -1
        shown = scan.mask[:, final] if scan.zero_masked else ops.any(scan.mask, axis=1)
        last = ops.where(shown[:, None], last, ops.zeros_like(last))
    return last, outputs[0] if scan.sequences else last, states


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    routine: Forward
    recurrence: Recurrence
    scan: Scan

    def forward(self, keep_residuals: bool) -> Forward:
        return dataclasses.replace(self.routine, keep=keep_residuals)

    def backward(self, wanted: tuple[bool, ...]) -> Backward:
        return Backward(self.routine, wanted)

    def reference(self, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self.routine.names, [*primals, *fixed], strict=True))
        recurrence = dataclasses.replace(
            self.recurrence,
            weights={name: given[name] for name in self.recurrence.weights},
            input_masks=ops.unstack(given["input_masks"]) if "input_masks" in given else [],
            recurrent_masks=(
                ops.unstack(given["recurrent_masks"]) if "recurrent_masks" in given else []
            ),
        )
        scan = dataclasses.replace(
            self.scan,
            x=given["x"],
            states=ops.unstack(given["states"], len(self.scan.states)),
            mask=given.get("mask"),
            cuts=given.get("cuts"),
            probe=None,
        )
        _, outputs, states = portable.run(recurrence, scan)
        return [*[outputs] * scan.sequences, ops.stack(states)]
