"""Drop-in replacements for Keras' recurrent layers.

They keep the stock class names, by which weight files are keyed.
"""

import inspect
from typing import Any, TypeVar

import keras

from keras_gates.framework.saving import register
from keras_gates.layers.base import Recurrent

Layer = TypeVar("Layer", bound=type)


def _with_stock_signature(cls: Layer) -> Layer:
    """Make `help` and notebooks show the stock arguments, followed by `engine`."""
    stock = getattr(keras.layers, cls.__name__)
    _, *named, rest = inspect.signature(stock.__init__).parameters.values()
    engine = inspect.Parameter("engine", inspect.Parameter.KEYWORD_ONLY, default="auto")
    signature = inspect.Signature([*named, engine, rest])

    class ForClassOnly:  # an instance's signature is that of its `__call__`
        def __get__(self, instance: Any, owner: type) -> inspect.Signature | None:
            return signature if instance is None and owner is cls else None

    cls.__signature__ = ForClassOnly()  # type: ignore[attr-defined]
    return cls


@register
@_with_stock_signature
class RNN(Recurrent):
    """`keras.layers.RNN`, fused for a `kg.Cell`, a stock cell, or a list of such cells.

    Args:
        engine: "auto" takes the fused engine wherever it can run; "fused" raises the reason where
            it can't; "portable" never takes it. `layer.last_engine` tells which one ran, and why.
    """


@register
@_with_stock_signature
class SimpleRNN(Recurrent, keras.layers.SimpleRNN):
    """`keras.layers.SimpleRNN` on the fused engine. See `RNN` for the `engine` argument."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The stock constructor accepts this argument and drops it.
        given = inspect.signature(SimpleRNN).bind(*args, **kwargs).arguments
        self.activity_regularizer = keras.regularizers.get(given.get("activity_regularizer"))


@register
@_with_stock_signature
class LSTM(Recurrent, keras.layers.LSTM):
    """`keras.layers.LSTM` on the fused engine. See `RNN` for the `engine` argument."""


@register
@_with_stock_signature
class GRU(Recurrent, keras.layers.GRU):
    """`keras.layers.GRU` on the fused engine. See `RNN` for the `engine` argument."""
