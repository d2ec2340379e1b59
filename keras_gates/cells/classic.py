"""Older remedies for vanishing gradients whose step is an elementwise `update`."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gates.cells.base import Cell, fixed
from keras_gates.cells.initializers import LSTM_SIGNS, Chrono, Identity, checked_lag, time_scales
from keras_gates.cells.standard import LSTMCell, SimpleRNNCell
from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


@register
class SigmoidRNNCell(SimpleRNNCell):
    """h = σ(U·x + W·h + b): Elman's network, whose slope is at most 1/4."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(units, **{"activation": "sigmoid"} | kwargs)


@register
class IRNNCell(SimpleRNNCell):
    """h = relu(U·x + W·h + b), starting from W = I and a small U (Le 2015)."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        defaults = {
            "activation": "relu",
            "kernel_initializer": keras.initializers.RandomNormal(stddev=0.001),
            "recurrent_initializer": Identity(),
        }
        super().__init__(units, **defaults | kwargs)


@register
class ChronoLSTMCell(LSTMCell):
    """An LSTM whose biases start with time scales of up to `max_lag` steps (Tallec 2018)."""

    def __init__(self, units: int, max_lag: float = 100, **kwargs: Any) -> None:
        defaults = {"bias_initializer": Chrono(max_lag, LSTM_SIGNS), "unit_forget_bias": False}
        super().__init__(units, **defaults | kwargs)


@register
class LeakyRNNCell(Cell):
    """h = (1 − α)·h + α·tanh(U·x + W·h + b), with a rate α for each unit.

    Args:
        max_lag: the time scales 1/α start spread from 2 to this many steps.
        learn_rates: whether training changes them.
    """

    def __init__(
        self, units: int, max_lag: float = 100, learn_rates: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(units, **kwargs)
        self.max_lag, self.learn_rates = checked_lag(max_lag), learn_rates

    @property
    def unit_weights(self) -> dict[str, Any]:
        logits = -np.log(time_scales(self.units, self.max_lag - 1))
        return {"rate_logit": {"initializer": fixed(logits), "trainable": self.learn_rates}}

    def unit_values(self) -> dict[str, Tensor]:
        return {"rate": ops.sigmoid(self.unit_variables["rate_logit"])}

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        return (1 - w.rate) * state.h + w.rate * ops.tanh(x.h + r.h)
