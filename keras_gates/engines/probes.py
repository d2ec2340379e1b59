"""How hooks see inside a scan.

An observer hands each scan a probe of zeros. The probe changes no value, and the engines return
gradient norms in place of its gradient.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras
from keras import ops

from keras_gates.cells.recurrence import Listener
from keras_gates.engines.scan import Scan
from keras_gates.framework.private import Tensor


class Observer(Protocol):
    def __call__(self, layer: Any, cell: Any, scan: Scan) -> Tensor | None:
        """The probe for this scan, or None to leave it unobserved."""


OBSERVER: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
_bypassed: contextvars.ContextVar[set[int] | None] = contextvars.ContextVar(
    "bypassed", default=None
)


@contextlib.contextmanager
def noting_bypassed() -> Iterator[set[int]]:
    """The ids of the probes that part of a gradient passes by meanwhile, so that it isn't counted.

    A gradient of a gradient comes back through the fused engine by two ways, and one has no probe.
    """
    token = _bypassed.set(found := set[int]())
    try:
        yield found
    finally:
        _bypassed.reset(token)


def note_bypassed(probe_id: int) -> None:
    if (found := _bypassed.get()) is not None:
        found.add(probe_id)


def norm(x: Tensor, axis: Any = -1) -> Tensor:
    """The Euclidean norm, also where the squares leave the number range (1e-25 in float32)."""
    if keras.backend.standardize_dtype(x.dtype) not in ("float32", "float64"):
        x = ops.cast(x, "float32")
    largest = ops.max(ops.abs(x), axis=axis, keepdims=True)
    scale = ops.where(ops.logical_and(largest > 0, ops.isfinite(largest)), largest, 1)
    return ops.squeeze(scale * ops.sqrt(ops.sum(ops.square(x / scale), axis, keepdims=True)), axis)


def tap_state(state: Tensor, probe: Tensor) -> Tensor:
    return _tap(state, probe, [], lambda g: norm(g, tuple(range(1, len(g.shape)))))


def product_taps(probes: list[Tensor]) -> Listener:
    """For one step's recurrent products, given a probe for each gate or one for all."""
    taken: set[int] = set()

    def tap(gates: range, operand: Tensor, product: Tensor) -> Tensor:
        # An example adds an outer product to the kernel's gradient, whose norm factorises. That of
        # a sum of two doesn't, so a gate that takes its product twice has none.
        factor = 1 if taken.isdisjoint(gates) else math.nan
        taken.update(gates)
        probe = probes[gates.start % len(probes)]
        return _tap(product, probe, [operand], lambda g, h: norm(h) * norm(g) * factor)

    return tap


def by_gate(probe: Tensor, gates: int) -> Tensor:
    """The probe with its last column once for each gate. Their norms combine as one vector's."""
    if gates == 1:
        return probe
    last = _tap(ops.repeat(ops.stop_gradient(probe[..., -1:]), gates, -1), probe[..., -1], [], norm)
    return ops.concatenate([probe[..., :-1], last], axis=-1)


def _tap(value: Tensor, probe: Tensor, extras: list[Tensor], measure: Callable[..., Any]) -> Tensor:
    """The identity on `value`. The probe's gradient is measure(value's gradient, *extras)."""

    @ops.custom_gradient
    def tap(value: Tensor, probe: Tensor, *extras: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        # PyTorch passes the gradient by name, after the arguments.
        def gradient(*arguments: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            g = ops.convert_to_tensor(arguments[0] if upstream is None else upstream)
            # A norm of 0 has no slope, and would make a second-order gradient NaN.
            size = measure(*map(ops.stop_gradient, (g, *extras)))
            return g, ops.cast(size, probe.dtype), *map(ops.zeros_like, extras)

        return ops.copy(value), gradient

    return tap(value, probe, *extras)
