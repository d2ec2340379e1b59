"""Each call's program. A graph traces the cell anew; an eager call can't afford to."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gates.cells.equations import Recurrence
from keras_gates.engines.fused.program import Program, trace_program
from keras_gates.engines.fused.tracing import Unfusable

# cell -> training -> (the settings and the behaviour that it was traced with, the result)
_latest: weakref.WeakKeyDictionary[Any, dict[bool, tuple[Hashable, Hashable, Program | str]]]
_latest = weakref.WeakKeyDictionary()


def program_of(recurrence: Recurrence, training: bool = False) -> Program | str:
    """The program for this call, or the reason why the cell has none."""
    if not tf.executing_eagerly():
        return _traced(recurrence)
    known, settings = _latest.setdefault(recurrence.cell, {}), _settings(recurrence)
    if training in known:
        old_settings, behaviour, result = known[training]
        if settings == old_settings and behaviour == _behaviour(recurrence, result):
            return result
    result = _traced(recurrence)
    known[training] = settings, _behaviour(recurrence, result), result
    return result


def _traced(recurrence: Recurrence) -> Program | str:
    try:
        return trace_program(recurrence)
    except Unfusable as reason:
        return f"the update of {type(recurrence.cell).__name__} can't be fused: {reason}"


def _settings(recurrence: Recurrence) -> Hashable:
    attributes = tuple(
        value if isinstance(value, int | float | str) else id(value)
        for name, value in vars(recurrence.cell).items()
        if not name.startswith("_")
    )
    masks = len(recurrence.input_masks), len(recurrence.recurrent_masks)
    return recurrence.weights["kernel"].dtype, masks, attributes


def _behaviour(recurrence: Recurrence, result: Program | str) -> Hashable:
    """What users' code makes of fixed inputs, since it may read a constant from anywhere."""
    cell = recurrence.cell
    activations = [getattr(cell, name, None) for name in ("activation", "recurrent_activation")]
    authors = [
        getattr(f, "__module__", "") or ""
        for f in (recurrence.equations.update, *activations)
        if f is not None
    ]
    if isinstance(result, str) or all(
        a.startswith(("keras_gates.", "keras.src.activations")) for a in authors
    ):
        return None
    rng, sizes = np.random.default_rng(0), np.geomspace(0.01, 30, 16)[:, None]
    counts = result.gates, len(result.recurrent_slots), result.states, result.unit_values
    values = iter((sizes * rng.normal(size=(sum(counts), 16, cell.units))).astype(result.dtype))
    arguments = ([tf.constant(next(values)) for _ in range(count)] for count in counts)
    return tuple(np.asarray(state).tobytes() for state in recurrence.update(*arguments))
