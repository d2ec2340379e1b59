"""Recurrent layers for Keras that train faster and show how far they remember."""

import importlib
from typing import Any

import wrapt

# Names load at first use, so that the command line starts without TensorFlow.
_EXPORTS = {
    "cells.standard": ["GRUCell", "LSTMCell", "SimpleRNNCell"],
    "layers.bidirectional": ["Bidirectional"],
    "layers.masking": ["DropMask"],
    "layers.standard": ["GRU", "LSTM", "RNN", "SimpleRNN"],
    "layers.whole_model": ["accelerate", "reset_states"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


@wrapt.when_imported("keras")
def _register_layers(_: Any) -> None:
    """`import keras_gates`, before or after Keras, is all that `load_model` needs."""
    for module in _EXPORTS:
        if module.startswith(("cells.", "layers.")):
            importlib.import_module(f"{__name__}.{module}")
