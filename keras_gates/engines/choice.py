"""Which engine runs a call, and why."""

import dataclasses
from typing import TYPE_CHECKING, Any

import keras

from keras_gates.cells.equations import Recurrence
from keras_gates.cells.standard import equations_of, why_no_equations
from keras_gates.engines import bindings
from keras_gates.engines.scan import Scan
from keras_gates.errors import InputError
from keras_gates.framework import backends, private

if TYPE_CHECKING:
    from keras_gates.engines.fused.program import Program

ENGINES = ("auto", "fused", "portable")


@dataclasses.dataclass(frozen=True)
class Engine:
    """The engine that ran a layer's latest call or trace: "fused" or "portable", and why."""

    name: str
    reason: str


def checked_engine(engine: str) -> str:
    if engine not in ENGINES:
        raise InputError(f"Argument `engine` must be one of {ENGINES}. Received: {engine!r}.")
    return engine


def is_streaming(recurrence: Recurrence, scan: Scan) -> bool:
    """Whether this call is of one time step, and cheaper as plain TensorFlow ops.

    That holds in an inference graph, and for an eager call that would have to trace its step.
    """
    if scan.x.shape[1] != 1 or keras.backend.backend() != "tensorflow":
        return False

    import tensorflow as tf

    return not recurrence.is_built_in if tf.executing_eagerly() else not scan.training


def objection(layer: Any, cell: Any) -> str | None:
    """Why no call of this cell in this layer is fused, as far as their settings tell."""
    wish = getattr(layer, "engine", "auto")
    if wish == "portable":
        return 'the layer was built with engine="portable"'
    if getattr(layer, "use_cudnn", False) is True:
        return "the layer was built with use_cudnn=True"
    if change := why_no_equations(cell):
        return f"{type(cell).__name__} {change}"
    if keras.backend.backend() not in bindings.BACKENDS:
        return f"the fused engine doesn't run on the {keras.backend.backend()} backend"
    if cell.compute_dtype not in ("float32", "float64"):
        return f"the fused engine computes in float32 or float64, not {cell.compute_dtype}"
    if device := backends.accelerator_of(cell):
        return f"the fused engine runs on CPUs, and the layer is placed on a {device}"
    if layer.unroll and wish == "auto":  # tools that read a graph op by op, as SHAP does, need it
        return "the layer was built with unroll=True, which asks for plain ops"
    return None


def lasting_objection(layer: Any, cell: Any) -> str | None:
    """The same, with what tracing the `update` of a built cell tells."""
    reason, equations = objection(layer, cell), equations_of(cell)
    if reason or equations is None or not cell.built:
        return reason

    from keras_gates.engines.fused.programs import program_of

    with private.in_layer_scope(cell):
        program = program_of(Recurrence.of(cell, equations, None, None, training=False))
    return program if isinstance(program, str) else None


@backends.uncompiled
def fused_program(recurrence: Recurrence, scan: Scan) -> "Program | str":
    """For a cell with no `objection`: this call's program, or why it needs the portable engine."""
    from keras_gates.engines.fused.programs import program_of

    weights = [*recurrence.weights.values()]
    if any(weight.dtype != scan.x.dtype for weight in weights):
        return "the cell has a weight of another dtype than it computes in"
    if reason := bindings.objection([scan.x, *scan.states, *weights], scan.training):
        return reason
    return program_of(recurrence)


def suits_xla(cell: Any, recurrence: Recurrence | None, scan: Scan) -> bool:
    """Whether XLA may have this call of a cell of ours. It compiles anew for each length."""
    if keras.backend.backend() != "tensorflow" or scan.x.shape[1] is None:
        return False

    import tensorflow as tf

    from keras_gates.engines.fused.programs import program_of

    if tf.executing_eagerly() or private.tracing_for_xla():
        return False
    if bindings.objection([scan.x, *map(keras.ops.copy, cell.weights)], scan.training):
        return False
    # An update that can be fused is known to hold nothing random.
    return recurrence is None or not isinstance(program_of(recurrence), str)
