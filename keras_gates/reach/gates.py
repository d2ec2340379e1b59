"""A cell's gates, activation slopes and forget factor at given inputs and states."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from keras_gates.cells.recurrence import Recurrence
from keras_gates.cells.standard import equations_of
from keras_gates.compiler import analysis
from keras_gates.compiler.graph import Node
from keras_gates.compiler.reference import Interpreter
from keras_gates.engines.trace.steps import traced
from keras_gates.framework import private

_ROWS_AT_ONCE = 1024  # every node's value is kept meanwhile


@dataclasses.dataclass(frozen=True)
class GateReading:
    """The inside of a cell's step. Every array is (rows, units).

    Attributes:
        gates: by name, the value of each gate.
        slopes: by name, the size of the slope of each activation that is not a gate.
        forget: how much of the old state the step hands on directly to `memory_part`, without a
            matrix product. None if it has no such path, or one that mixes its entries.
        is_ungated: the cell is known to have no path past its recurrent kernel.
    """

    gates: dict[str, np.ndarray]
    slopes: dict[str, np.ndarray]
    forget: np.ndarray | None
    is_ungated: bool


def read_gates(cell: Any, x: np.ndarray, states: list[np.ndarray]) -> GateReading | None:
    """Take one step from each row of `x` and `states`. None if the cell can't be read."""
    if (equations := equations_of(cell)) is None:
        return None
    with private.in_layer_scope(cell):
        recurrence = Recurrence.of(cell, equations)
        if isinstance(recording := traced(recurrence), str):
            return None
        step, dtype = recording.step, "float64" if cell.compute_dtype == "float64" else "float32"
        weights = [ops.convert_to_numpy(w).astype(dtype) for w in recording.weights(recurrence)]

    by_block = analysis.first_nonlinearities(step, recording.activations, 0, cell.units)
    found = {recurrence.gates[block]: entry for block, entry in by_block.items()}
    gates = {name: entry.value for name, entry in found.items() if entry.is_gate}
    slopes = {name: entry.slope for name, entry in found.items() if not entry.is_gate}
    memory = recurrence.states.index(memory_part(recurrence.states))
    paths = analysis.direct_paths(step, memory)
    is_readable = paths.get(memory, True) is not None
    factors = [factor for factor in paths.values() if factor and is_readable]

    constants = recording.constants.astype(dtype)
    evaluate = Interpreter(dataclasses.replace(step, dtype=dtype), weights, [], constants)
    leaves = dict(zip([step.input, *step.states], [x, *states], strict=True))
    values = _in_batches(evaluate, [*gates.values(), *slopes.values(), *factors], leaves)
    is_carried = bool(paths) or analysis.has_linear_memory(step, recording.activations)
    return GateReading(
        gates={name: values[node] for name, node in gates.items()},
        slopes={name: np.abs(values[node]) for name, node in slopes.items()},
        forget=np.hypot.reduce([np.abs(values[f]) for f in factors]) if factors else None,
        is_ungated=not (gates or is_carried),
    )


def memory_part(parts: tuple[str, ...]) -> str:
    """The part of the state whose forget factor is read."""
    return "c" if "c" in parts else parts[0]


def gate_names(cell: Any) -> tuple[str, ...]:
    """In the order of the kernels' blocks. Empty if they aren't known."""
    return tuple(getattr(equations_of(cell) or cell, "gates", ()))


def _in_batches(
    evaluate: Interpreter, nodes: list[Node], leaves: dict[Node, np.ndarray]
) -> dict[Node, np.ndarray]:
    count = len(next(iter(leaves.values())))
    values = {node: np.empty((count, node.size), evaluate.dtype) for node in nodes}
    for first in range(0, count, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        given = {n: v[rows].astype(evaluate.dtype).reshape(-1, *n.shape) for n, v in leaves.items()}
        with np.errstate(all="ignore"):  # the branch that a `where` doesn't take may overflow
            for node, value in zip(nodes, evaluate(nodes, given), strict=True):
                values[node][rows] = value.reshape(-1, node.size)
    return values
