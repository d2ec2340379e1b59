"""Whether a subclass, an instance or a patch makes a cell do more than its class's step.

The engines stand in for a cell's calls. They may do so only while nothing here has changed.
"""

from typing import Any

import keras

from keras_gates.framework import private
from keras_gates.framework.patching import author, method_author

_AROUND_THE_STEP = (*private.CALL_PATH, "get_dropout_mask", "get_recurrent_dropout_mask")
WEIGHTS = ("kernel", "recurrent_kernel", "bias")


def change_in(cell: keras.Layer, package: str) -> str | None:
    """How calling `cell` differs from running the `call` that `package` wrote for it."""
    kind = type(cell)
    if method_author(cell, "call") != package:
        return "has a `call` of its own"
    for name in _AROUND_THE_STEP:
        if hasattr(kind, name) and method_author(cell, name) != "keras":
            return f"has a `{name}` of its own"
    for name in WEIGHTS:
        if hasattr(getattr(kind, name, None), "__get__"):  # as LoRA's and DropConnect's are
            return f"computes its `{name}` at each step"
    if cell.activity_regularizer:
        return "has an activity regulariser, which Keras applies at each step"
    if cell.quantization_mode:
        return "is quantised"
    return None


def change_in_stock_step(cell: Any) -> str | None:
    """How Keras' own step for a simple, LSTM or GRU cell departs from our equations for it."""
    if isinstance(cell, keras.layers.SimpleRNNCell):
        if cell.activation is None or 1 in (cell.dropout, cell.recurrent_dropout):
            return "has no activation, or a dropout rate of 1"
    else:
        if isinstance(cell, keras.layers.LSTMCell):
            for name in private.LSTM_STEP:
                if method_author(cell, name) != "keras":
                    return f"has a `{name}` of its own"
        by_gate = cell.implementation == 1
        if by_gate != ("dropout_mask_count" in vars(cell)) and cell.dropout:
            return "had `implementation` set after it was made"
        if cell.recurrent_dropout and not (by_gate and "dropout_mask_count" in vars(cell)):
            return "had `recurrent_dropout` set after it was made"
    if cell.built and bool(cell.use_bias) != (cell.bias is not None):
        return "had `use_bias` set after it was built"
    is_gru_with_bias = isinstance(cell, keras.layers.GRUCell) and cell.built and cell.use_bias
    if is_gru_with_bias and bool(cell.reset_after) != (len(cell.bias.shape) == 2):
        return "had `reset_after` set after it was built"
    return None


def has_stock_activations(cell: Any) -> bool:
    """Keras' own functions keep no state, and read nothing but their argument."""
    functions = (getattr(cell, name, None) for name in ("activation", "recurrent_activation"))
    return all(function is None or _is_stock_activation(function) for function in functions)


def _is_stock_activation(function: Any) -> bool:
    is_keras = author(function) == "keras"  # so are its wrappers round others' functions
    return is_keras and getattr(keras.activations, function.__name__, None) is function
