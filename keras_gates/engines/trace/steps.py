"""Each call's step: what the cell computes now.

Users' code may read anything, so it is traced at every call. Only our own `update`s, with Keras'
own activations, are known to depend on nothing but what `_identity` lists.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import cachetools
import keras
import numpy as np
from keras import ops

from keras_gates.cells.recurrence import Recurrence
from keras_gates.compiler.locks import fork_safe_lock
from keras_gates.compiler.step import Step
from keras_gates.engines.trace.recording import Recording, Untraceable, record
from keras_gates.engines.trace.tensorflow import accept_tensorflow_functions
from keras_gates.framework import backends, private

_steady: weakref.WeakKeyDictionary[Any, Step] = weakref.WeakKeyDictionary()  # by cell


@backends.uncompiled
def traced(recurrence: Recurrence) -> Recording | str:
    """This call's step, or the reason why the cell has none."""
    try:
        return _built_in(recurrence) if recurrence.is_built_in else _users(recurrence)
    except Untraceable as reason:
        return f"the step of {type(recurrence.cell).__name__} can't be fused: {reason}"


def _identity(recurrence: Recurrence) -> Hashable:
    cell, member = recurrence.cell, recurrence.member
    optional = (recurrence.recurrent_kernel, recurrence.bias, recurrence.recurrent_bias)
    return (
        recurrence.built_in("update"),
        getattr(cell, "activation", None),
        getattr(cell, "recurrent_activation", None),
        *(tuple(member(name) or ()) for name in ("gates", "states", "outputs")),
        *(tuple(recurrence.unit_values), *(weight is None for weight in optional)),
        *(tuple(weight.shape) for weight in recurrence.weights),
        *(len(recurrence.input_masks), len(recurrence.recurrent_masks)),
        backends.dtype_of(recurrence.kernel),
    )


@cachetools.cached(cachetools.LRUCache(256), _identity, fork_safe_lock())
def _built_in(recurrence: Recurrence) -> Recording:
    return record(recurrence)


def _users(recurrence: Recurrence) -> Recording:
    """An eager loop would run the Python at each step, so a new step is traced a second time."""
    recording = _pure(recurrence)
    if backends.is_eager() and recording.step != _steady.get(recurrence.cell):
        again = _pure(recurrence)
        if again.step != recording.step or _values(again) != _values(recording):
            raise Untraceable("its Python code does something else each time that it runs")
        _steady[recurrence.cell] = recording.step
    return recording


def _values(recording: Recording) -> list[bytes]:
    fixed = [value for value in recording.captured if not isinstance(value, keras.Variable)]
    return [ops.convert_to_numpy(value).tobytes() for value in (recording.constants, *fixed)]


def _pure(recurrence: Recurrence) -> Recording:
    """TensorFlow's own random numbers and assignments pass Keras by, but show in a graph."""
    if keras.backend.backend() != "tensorflow":
        return record(recurrence)
    accept_tensorflow_functions()
    with private.scratch_graph() as scratch:
        recording = record(recurrence)
        if private.has_side_effects(scratch):
            raise Untraceable("it changes a variable or draws random numbers")
    is_usable = all(isinstance(v, keras.Variable | np.ndarray) for v in recording.captured)
    return recording if is_usable else record(recurrence)  # that graph's tensors can't leave it
