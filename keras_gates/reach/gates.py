"""A cell's gates, activation slopes and forget factor at given inputs and states."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gates.cells.equations import Equations, Recurrence
from keras_gates.cells.ordinary import DeepTransitionRNNCell, JordanRNNCell, SkipRNNCell
from keras_gates.cells.standard import GRUCell, equations_of
from keras_gates.engines.probes import norm
from keras_gates.framework import backends, private
from keras_gates.framework.private import Tensor

_UNGATED = (DeepTransitionRNNCell, JordanRNNCell, SkipRNNCell)  # of those with no `update` to read


@dataclasses.dataclass(frozen=True)
class GateReading:
    """The inside of a cell's step. Every array is (rows, units).

    Attributes:
        gates: by name, the value of each gate.
        slopes: by name, the size of the slope of each activation that is not a gate.
        forget: how much of the old state the step hands on directly to `memory_part`, without the
            recurrent kernel. None if it has no such path.
        is_ungated: the cell is known to have no path past its recurrent kernel.
    """

    gates: dict[str, np.ndarray]
    slopes: dict[str, np.ndarray]
    forget: np.ndarray | None
    is_ungated: bool


def read_gates(cell: Any, x: np.ndarray, states: list[np.ndarray]) -> GateReading | None:
    """Take one step from each row of `x` and `states`. None if the cell can't be read."""
    if type(cell) in _UNGATED:
        return GateReading({}, {}, None, is_ungated=True)
    equations = _gate_equations(cell)
    if equations is None or keras.backend.backend() != "tensorflow":
        return None
    with private.in_layer_scope(cell):
        found = backends.run_as_graph(lambda: _inside(cell, equations, x, states))
    found = tree.map_structure(np.asarray, found)
    slopes = found["slopes"] if equations_of(cell) else {}
    is_ungated = not found["gates"] and "forget" not in found
    return GateReading(found["gates"], slopes, found.get("forget"), is_ungated)


def memory_part(parts: tuple[str, ...]) -> str:
    """The part of the state whose forget factor is read."""
    return "c" if "c" in parts else parts[0]


def gate_names(cell: Any) -> tuple[str, ...]:
    """In the order of the kernels' blocks. Empty if they aren't known."""
    return tuple(getattr(_gate_equations(cell) or cell, "gates", ()))


def _gate_equations(cell: Any) -> type[Equations] | None:
    """A GRU's gates are the same wherever its reset gate is applied; only the candidate differs."""
    is_gru = type(cell) in (keras.layers.GRUCell, GRUCell) and not cell.reset_after
    return GRUCell if is_gru else equations_of(cell)


def _inside(cell: Any, equations: type[Equations], x: Tensor, old: list[Tensor]) -> dict[str, Any]:
    import tensorflow as tf

    from keras_gates.reach.activations import activations

    recurrence = Recurrence.of(cell, equations, None, None, training=False)
    x, *old = map(tf.constant, (x, *old))
    inputs, recurrent = map(recurrence.split, (recurrence.project(x), recurrence.recur(old[0])))
    inputs, old = [list(map(tf.identity, group)) for group in (inputs, old)]
    new = recurrence.update(inputs, recurrent, old)
    found = activations(dict(zip(equations.gates, inputs, strict=True)))
    result: dict[str, Any] = {
        "gates": {name: a.value for name, a in found.items() if a.is_gate},
        "slopes": {name: a.slope for name, a in found.items() if not a.is_gate},
    }
    # The forget gate, for any cell: how much of the old state the update hands on directly.
    direct = tf.gradients(new[recurrence.states.index(memory_part(recurrence.states))], old)
    if direct := [slope for slope in direct if slope is not None]:
        result["forget"] = norm(ops.stack(direct, axis=-1))
    return result
