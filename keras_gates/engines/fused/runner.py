"""Runs the kernels on NumPy arrays. Every shape is checked here, before any pointer is taken.

The arrays are "x", "states" (parts, batch, units) and the `Recurrence`'s weights, and may include
"mask", "cuts", "input_masks" and "recurrent_masks". The backward pass also reads "d_final",
"history" and, for sequences, "d_outputs".
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import cachetools
import numpy as np

from keras_gates.compiler.cpu.runtime.commands import CommandBuffer
from keras_gates.compiler.locks import fork_safe_lock
from keras_gates.engines.fused.passes import Pass, Plan, Shapes
from keras_gates.engines.fused.program import Program
from keras_gates.errors import InputError

Arrays = dict[str, np.ndarray]
_Signature = tuple[tuple[str, tuple[int, ...]], ...]

_SCRIPT_BYTES = 32 << 20  # batches that are padded to their longest example come in many shapes
_PROGRAMS = 64  # whose scripts, and so whose kernels, are kept
_caching = fork_safe_lock()


def forward(plan: Plan, arrays: Arrays, keep_history: bool) -> Arrays:
    """Returns "outputs", the "final" states and the "history", which is empty unless kept."""
    script = _script(plan, _signature(arrays), Pass.forward, keep_history)
    return script.replay(_in_c_order(plan.program, arrays))


def backward(plan: Plan, arrays: Arrays, wanted: frozenset[str]) -> Arrays:
    """Returns gradients as `Pass.backward` names them."""
    script = _script(plan, _signature(arrays), Pass.backward, wanted)
    if arrays["history"].size != script.sizes["history"]:
        arrays = arrays | {"history": forward(plan, arrays, keep_history=True)["history"]}
    return script.replay(_in_c_order(plan.program, arrays))


def _script(
    plan: Plan, signature: _Signature, write: Callable[..., CommandBuffer], what: Any
) -> CommandBuffer:
    key = plan, signature, write, what
    with _caching:
        scripts = _scripts_of(plan.program)
        script = scripts.get(key)
    if script is None:
        script = write(Pass(plan, _checked(plan.program, dict(signature))), what)
        with _caching, contextlib.suppress(ValueError):  # one too large to keep
            scripts[key] = script
    return script


@functools.lru_cache(_PROGRAMS)
def _scripts_of(program: Program) -> cachetools.LRUCache[Any, CommandBuffer]:
    return cachetools.LRUCache(_SCRIPT_BYTES, CommandBuffer.nbytes)


def _signature(arrays: Arrays) -> _Signature:
    return tuple([(name, array.shape) for name, array in arrays.items() if name != "history"])


def _in_c_order(program: Program, arrays: Arrays) -> Arrays:
    return {"constants": program.constant_values} | {
        name: np.ascontiguousarray(array, bool if name in ("mask", "cuts") else program.dtype)
        for name, array in arrays.items()
    }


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
        if shape != expected[name]:
            raise InputError(
                f"For input of shape {x}, a layer of {units} units built for {features} "
                f"features needs `{name}` of shape {expected[name]}. Received {shape}."
            )
    return shapes
