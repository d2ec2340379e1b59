"""A layer for each of our further cells."""

from typing import Any

import keras

from keras_gates.cells import classic, modern, multistage
from keras_gates.framework.saving import register
from keras_gates.layers.base import Recurrent

_LAYER_OPTIONS = (
    *("return_sequences", "return_state", "go_backwards", "stateful", "unroll"),
    *("zero_output_for_mask", "engine", "name", "activity_regularizer", "input_shape"),
)
_SHARED_OPTIONS = ("dtype", "trainable")


class _OfOneCell(Recurrent):
    """Takes its cell's arguments and those of `kg.RNN` together, as `keras.layers.LSTM` does."""

    cell_class: type[keras.Layer]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__doc__ = cls.__doc__ or cls.cell_class.__doc__

    def __init__(self, units: int, *args: Any, **kwargs: Any) -> None:
        own = {name: kwargs.pop(name) for name in _LAYER_OPTIONS if name in kwargs}
        shared = {name: kwargs[name] for name in _SHARED_OPTIONS if name in kwargs}
        super().__init__(self.cell_class(units, *args, name="cell", **kwargs), **own, **shared)

    @property
    def units(self) -> int:
        return self.cell.units

    def get_config(self) -> dict[str, Any]:
        config = self.cell.get_config() | super().get_config()
        del config["cell"]
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_OfOneCell":
        return cls(**config)


@register
class SigmoidRNN(_OfOneCell):
    cell_class = classic.SigmoidRNNCell


@register
class IRNN(_OfOneCell):
    cell_class = classic.IRNNCell


@register
class ChronoLSTM(_OfOneCell):
    cell_class = classic.ChronoLSTMCell


@register
class LeakyRNN(_OfOneCell):
    cell_class = classic.LeakyRNNCell


@register
class JordanRNN(_OfOneCell):
    cell_class = multistage.JordanRNNCell


@register
class SkipRNN(_OfOneCell):
    cell_class = multistage.SkipRNNCell


@register
class DeepTransitionRNN(_OfOneCell):
    cell_class = multistage.DeepTransitionRNNCell


@register
class LMU(_OfOneCell):
    cell_class = multistage.LMUCell


@register
class JANET(_OfOneCell):
    cell_class = modern.JANETCell


@register
class IndRNN(_OfOneCell):
    cell_class = modern.IndRNNCell


@register
class MinGRU(_OfOneCell):
    cell_class = modern.MinGRUCell


@register
class LRU(_OfOneCell):
    cell_class = modern.LRUCell


@register
class SLSTM(_OfOneCell):
    cell_class = modern.SLSTMCell
