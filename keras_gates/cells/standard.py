"""The three cells that Keras ships. Stock instances run on these equations too."""

from typing import Any

import keras

from keras_gates.cells.equations import Equations
from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


@register
class SimpleRNNCell(Equations, keras.layers.SimpleRNNCell):
    """h = g(U·x + W·h + b). Arguments as in `keras.layers.SimpleRNNCell`."""

    gates = ("h",)

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        return self.activation(x.h + r.h)


@register
class LSTMCell(Equations, keras.layers.LSTMCell):
    """c = f·c + i·g, h = o·tanh(c) (Hochreiter 1997, Gers 2000).

    Arguments as in `keras.layers.LSTMCell`. The kernels' columns are in the order i, f, g, o.
    """

    gates = ("i", "f", "g", "o")
    states = ("h", "c")

    def update(self, x: Any, r: Any, state: Any, w: Any) -> tuple[Tensor, Tensor]:
        i = self.recurrent_activation(x.i + r.i)
        f = self.recurrent_activation(x.f + r.f)
        o = self.recurrent_activation(x.o + r.o)
        c = f * state.c + i * self.activation(x.g + r.g)
        return o * self.activation(c), c


@register
class GRUCell(Equations, keras.layers.GRUCell):
    """h = z·h + (1 − z)·tanh(U·x + r·(W·h)) (Cho 2014).

    Arguments as in `keras.layers.GRUCell`. The kernels' columns are in the order z, r, h.
    """

    gates = ("z", "r", "h")

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        keep = self.recurrent_activation(x.z + r.z)
        reset = self.recurrent_activation(x.r + r.r)
        return keep * state.h + (1 - keep) * self.activation(x.h + reset * r.h)

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        step = Equations.call if self.reset_after else keras.layers.GRUCell.call
        return step(self, inputs, states, training)


_STOCK: dict[type, type[Equations]] = {
    keras.layers.SimpleRNNCell: SimpleRNNCell,
    keras.layers.LSTMCell: LSTMCell,
    keras.layers.GRUCell: GRUCell,
}


def equations_of(cell: Any) -> type[Equations] | None:
    """The equations that say all that `cell` does, or None for a cell of another form."""
    if not getattr(cell, "reset_after", True):  # its reset gate sits before the product
        return None
    if getattr(cell, "activity_regularizer", None):  # which Keras applies at each call of the cell
        return None
    if isinstance(cell, Equations):
        return type(cell) if type(cell).call in (Equations.call, GRUCell.call) else None
    return _STOCK.get(type(cell))


def state_names(cell: Any, count: int) -> tuple[str, ...]:
    """Names for the `count` parts of any cell's state."""
    declared = getattr(equations_of(cell) or cell, "states", None)
    if isinstance(declared, tuple) and len(declared) == count:
        return declared
    if count == 2 and "LSTM" in "".join(kind.__name__ for kind in type(cell).__mro__):
        return ("h", "c")
    return ("h", *(f"s{index}" for index in range(1, count)))
