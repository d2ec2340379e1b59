"""Each call's program: the step that the cell computes now.

Users' code may read anything, so it is traced at every call. Only our own equations, with Keras'
own activations, are known to depend on nothing but what `_identity` lists.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import cachetools
import keras

from keras_gates.cells.equations import Recurrence
from keras_gates.compiler.locks import fork_safe_lock
from keras_gates.engines.fused.program import Program, trace_program
from keras_gates.engines.fused.symbolic import Unfusable

_latest: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()  # by cell


def program_of(recurrence: Recurrence) -> Program | str:
    """The program for this call, or the reason why the cell has none."""
    try:
        if recurrence.is_built_in:
            return _built_in(recurrence)
        if keras.backend.backend() != "tensorflow":
            raise Unfusable("only TensorFlow traces cells of one's own")
        import tensorflow as tf

        return _steady(recurrence) if tf.executing_eagerly() else trace_program(recurrence)
    except Unfusable as reason:
        return f"the update of {type(recurrence.cell).__name__} can't be fused: {reason}"


def _identity(recurrence: Recurrence) -> Hashable:
    cell = recurrence.cell
    return (
        recurrence.built_in("update"),
        getattr(cell, "activation", None),
        getattr(cell, "recurrent_activation", None),
        recurrence.gates,
        recurrence.states,
        recurrence.output_indices,
        recurrence.unit_names,
        recurrence.weights["kernel"].dtype,
        "recurrent_kernel" in recurrence.weights,
        len(recurrence.input_masks),
        len(recurrence.recurrent_masks),
    )


@cachetools.cached(cachetools.LRUCache(256), _identity, fork_safe_lock())
def _built_in(recurrence: Recurrence) -> Program:
    return trace_program(recurrence)


def _steady(recurrence: Recurrence) -> Program:
    """An eager loop would run the Python at each step, so a new program is traced a second time."""
    program = trace_program(recurrence)
    if program != _latest.get(recurrence.cell):
        again = trace_program(recurrence)
        if again != program or again.constant_values.tobytes() != program.constant_values.tobytes():
            raise Unfusable("its Python code does something else each time that it runs")
        _latest[recurrence.cell] = program
    return program
