"""The fused engine: a step's graph, compiled into a forward and a backward kernel for the CPU."""

import dataclasses
from typing import Any

import keras

from keras_gates.cells.standard import why_no_equations
from keras_gates.compiler.cpu.codegen import target
from keras_gates.compiler.cpu.routines import BackwardRoutine, ForwardRoutine, why_too_large
from keras_gates.compiler.cpu.signature import Signature
from keras_gates.engines import bindings
from keras_gates.engines.interpreted import Interpreted
from keras_gates.engines.masks import without_padding
from keras_gates.engines.probes import note_bypassed
from keras_gates.engines.request import Request
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework import backends
from keras_gates.framework.private import Tensor

HOW = "the cell's step is compiled for this CPU"


@backends.uncompiled
def objection(request: Request, scan: Scan) -> str | None:
    if reason := objection_to_settings(request.layer, request.cell, request.recurrence is not None):
        return reason
    if is_streaming(request, scan):
        return "for one time step, plain ops cost less than a kernel call"
    weights, dtype = request.recurrence.weights, request.cell.compute_dtype
    if any(backends.dtype_of(tensor) != dtype for tensor in (scan.x, *weights)):
        return f"the cell computes in {dtype}, and has a weight or an input of another dtype"
    primals = [scan.x, *scan.states, *weights]
    return bindings.objection(primals, scan.training) or objection_to_step(request)


def objection_to_settings(layer: Any, cell: Any, has_equations: bool) -> str | None:
    """Why no call of this cell in this layer is fused, as far as their settings tell."""
    wish = getattr(layer, "engine", "auto")
    if wish == "portable":
        return 'the layer was built with engine="portable"'
    if getattr(layer, "use_cudnn", False) is True:
        return "the layer was built with use_cudnn=True"
    if not has_equations:
        return f"{type(cell).__name__} {why_no_equations(cell)}"
    if keras.backend.backend() not in bindings.BACKENDS:
        return f"the fused engine doesn't run on the {keras.backend.backend()} backend"
    if cell.compute_dtype not in ("float32", "float64"):
        return f"the fused engine computes in float32 or float64, not {cell.compute_dtype}"
    if device := backends.accelerator_of(cell):
        return f"the fused engine runs on CPUs, and the layer is placed on a {device}"
    if layer.unroll and wish == "auto":  # tools that read a graph op by op, as SHAP does, need it
        return "the layer was built with unroll=True, which asks for plain ops"
    return None


def objection_to_step(request: Request) -> str | None:
    return request.why_no_graph or why_too_large(request.recording.step)


def is_streaming(request: Request, scan: Scan) -> bool:
    """Whether this call is of one time step, and cheaper as plain ops.

    That holds in an inference graph, and for an eager call that would have to trace its step.
    """
    if scan.x.shape[1] != 1 or request.wish != "auto" or request.recurrence is None:
        return False
    if keras.backend.backend() == "jax":  # whose plain loop is compiled at each eager call
        return False
    return not request.recurrence.is_built_in if backends.is_eager() else not scan.training


@backends.uncompiled
def run(request: Request, scan: Scan) -> ScanOutputs:
    step = request.recording.step
    signature = Signature(
        step,
        target.host(),
        bindings.thread_count(),
        reverse=scan.reverse,
        sequences=scan.sequences,
        hold=not scan.zero_masked,
        has_probe=scan.probe is not None,
        has_mask=scan.mask is not None,
        has_cuts=scan.cuts is not None,
    )
    operands = request.operands(scan)
    function = _Function(signature, id(scan.probe))
    outputs, *states = bindings.apply(function, operands.primals, operands.fixed)
    if not scan.sequences:
        return outputs, outputs, states
    is_first_state = step.outputs == step.new_states[:1] and scan.mask is None
    return states[0] if is_first_state else outputs[:, -1], outputs, states  # a slice costs an op


@dataclasses.dataclass(frozen=True)
class _Function:
    signature: Signature
    probe_id: int

    def forward(self, keep_residuals: bool) -> ForwardRoutine:
        return ForwardRoutine(self.signature, keep_residuals)

    def backward(self, wanted: tuple[bool, ...]) -> BackwardRoutine:
        return BackwardRoutine(self.signature, wanted)

    def reference(self, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
        note_bypassed(self.probe_id)
        signature = self.signature
        given, _ = signature.unpack([*primals, *fixed])
        options = signature.reverse, signature.sequences, not signature.hold
        scan = Scan(given.x, list(given.states), given.mask, *options, cuts=given.cuts)
        graph = Interpreted(signature.step, given)
        last, outputs, states = graph.loop(graph.hoisted(without_padding(scan)), scan)
        return [outputs if signature.sequences else last, *states]
