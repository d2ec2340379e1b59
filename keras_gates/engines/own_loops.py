"""Layers whose `call` or `inner_loop` is the user's own.

That code runs as it is written. The engines take over where it reaches Keras' loop, which a
subclass does through `super()`, and so past anything that is set on the instance. Keras' classes
are therefore patched, once, to turn aside for the layer whose own code is running, and no other.
"""

import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_gates.engines.choice import Choice
from keras_gates.engines.probes import OBSERVER
from keras_gates.engines.scan import ScanOutputs
from keras_gates.errors import InputError
from keras_gates.framework import private
from keras_gates.framework.patching import author

InnerLoop = Callable[..., ScanOutputs]

KNOWN_AUTHORS = ("keras", "keras_gates")
UNREACHED = Choice("portable", "the layer has a loop of its own, which never calls Keras'")


@dataclasses.dataclass
class _Visit:
    layer: keras.layers.RNN
    loop: InnerLoop  # what to run in place of Keras'
    reached: bool = False


_visit: contextvars.ContextVar[_Visit | None] = contextvars.ContextVar("visit", default=None)


def is_stock(layer: keras.layers.RNN, start: type | None = None) -> bool:
    """Whether no `inner_loop` of the layer's classes, from `start` on, is a user's."""
    kinds = type(layer).__mro__
    members = map(vars, kinds[kinds.index(start) if start else 0 :])
    return all(author(m["inner_loop"]) in KNOWN_AUTHORS for m in members if "inner_loop" in m)


def run_as_written(layer: keras.layers.RNN, code: Callable[[], Any], loop: InnerLoop) -> Any:
    """Run `code`, with `loop` in place of Keras' loop for this layer."""
    if (outer := _visit.get()) and outer.layer is layer:
        return code()
    for kind in (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU):
        if author(kind.inner_loop) == "keras":
            kind.inner_loop = _diverted(kind)
    token = _visit.set(visit := _Visit(layer, loop))
    try:
        result = code()
    finally:
        _visit.reset(token)
    if not visit.reached:
        _report_unreached(layer)
    return result


def arriving(layer: keras.layers.RNN, run: Callable[[], ScanOutputs]) -> ScanOutputs:
    """Run our loop, which calls Keras' real one for cuDNN."""
    visit = _visit.get()
    if visit is None or visit.layer is not layer:
        return run()
    visit.reached, token = True, _visit.set(None)
    try:
        return run()
    finally:
        _visit.reset(token)


def _diverted(kind: type[keras.layers.RNN]) -> InnerLoop:
    stock = kind.inner_loop

    @functools.wraps(stock)
    def inner_loop(layer: keras.layers.RNN, *args: Any, **kwargs: Any) -> ScanOutputs:
        visit = _visit.get()
        if visit and visit.layer is layer and _ends_in_stock_code(layer, kind):
            return visit.loop(layer, *args, **kwargs)
        return stock(layer, *args, **kwargs)

    return inner_loop


def _ends_in_stock_code(layer: keras.layers.RNN, kind: type) -> bool:
    """Keras' LSTM and GRU call the next class's loop, which may be a user's in its turn."""
    kinds = type(layer).__mro__
    return kind is keras.layers.RNN or is_stock(layer, kinds[kinds.index(kind) + 1])


def _report_unreached(layer: keras.layers.RNN) -> None:
    vars(layer)["last_engine"] = UNREACHED
    cause = f'Layer "{layer.name}" has a loop of its own, which never calls `super().inner_loop`'
    if getattr(layer, "bptt_steps", None) and private.in_training_call():
        raise InputError(
            f"{cause}, so `truncate_bptt` can't cut it. Put the step in its cell, or undo the "
            "truncation for this layer with `kg.truncate_bptt(layer, None)`."
        )
    if OBSERVER.get():
        warnings.warn(f"{cause}, so the hooks leave it out.", stacklevel=2)
