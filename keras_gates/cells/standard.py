"""The three cells that Keras ships. Stock instances run on these equations too."""

from typing import Any

import keras
from keras import ops

from keras_gates.cells.changes import change_in, change_in_stock_step
from keras_gates.cells.equations import Equations
from keras_gates.errors import InputError
from keras_gates.framework.patching import author, method_author
from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


class _Standard(Equations):
    """Equations for a stock cell. Where they aren't the step that Keras would take, Keras' runs."""

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        if not (change := self._change_in_step()):
            return super().call(inputs, states, training)
        if method_author(self, "update") != "keras_gates" or Equations._writes_whole_step(self):
            raise InputError(
                f"{type(self).__name__} {change}. Keras' step then runs, which would ignore its "
                "`update` or `step`. Keep one of the two changes, or write the step as a `call`."
            )
        output, new = self._stock_call()(inputs, states, training)
        return self._read_out_step(output, inputs), new

    def _stock_call(self) -> Any:
        return super(Equations, self).call  # type: ignore[misc]

    def _change_in_step(self) -> str | None:
        if author(getattr(self._stock_call(), "__func__", None)) != "keras":
            return "inherits a `call` that isn't Keras'"
        has_own_update = method_author(self, "update") != "keras_gates"
        if has_own_update and not getattr(self, "reset_after", True):
            return "has reset_after=False, so a step has one product after another"
        return change_in_stock_step(self)


@register
class SimpleRNNCell(_Standard, keras.layers.SimpleRNNCell):
    """h = g(U·x + W·h + b). Arguments as in `keras.layers.SimpleRNNCell`."""

    gates = ("h",)

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        return self.activation(x.h + r.h)


@register
class LSTMCell(_Standard, keras.layers.LSTMCell):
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
class GRUCell(_Standard, keras.layers.GRUCell):
    """h = z·h + (1 − z)·tanh(U·x + r·(W·h)) (Cho 2014).

    Arguments as in `keras.layers.GRUCell`. The kernels' columns are in the order z, r, h.
    """

    gates = ("z", "r", "h")

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        keep = self.recurrent_activation(x.z + r.z)
        reset = self.recurrent_activation(x.r + r.r)
        return keep * state.h + (1 - keep) * self.activation(x.h + reset * r.h)

    def step(self, x: Tensor, state: Any, w: Any) -> tuple[Tensor, Tensor]:
        """With `reset_after=False` the candidate is tanh(U·x + W·(r·h)), as in the paper."""
        x_z, x_r, x_h = ops.split(w.project(x), 3, axis=-1)
        r_z, r_r = ops.split(w.recur(state.h, "z", "r"), 2, axis=-1)
        keep, reset = self.recurrent_activation(x_z + r_z), self.recurrent_activation(x_r + r_r)
        h = keep * state.h + (1 - keep) * self.activation(x_h + w.recur(reset * state.h, "h"))
        return h, h

    def _writes_whole_step(self) -> bool:
        return not self.reset_after or Equations._writes_whole_step(self)


_STOCK: dict[type, type[Equations]] = {
    keras.layers.SimpleRNNCell: SimpleRNNCell,
    keras.layers.LSTMCell: LSTMCell,
    keras.layers.GRUCell: GRUCell,
}


def equations_of(cell: Any) -> type[Equations] | None:
    """The equations that say all that `cell` does, or None if it must run as it is written."""
    return None if why_no_equations(cell) else _STOCK.get(type(cell), type(cell))


def why_no_equations(cell: Any) -> str | None:
    """What keeps the engines from running `cell` as its equations, as words to follow its name."""
    if isinstance(cell, _Standard):
        return change_in(cell, "keras_gates") or cell._change_in_step()
    if isinstance(cell, Equations):
        return change_in(cell, "keras_gates")
    if equations := _STOCK.get(type(cell)):
        steps = equations.update, getattr(equations, "step", equations.update)
        if {*map(author, steps)} != {"keras_gates"}:
            return f"is Keras' own, and the step of kg.{equations.__name__} has been replaced"
        return change_in(cell, "keras") or change_in_stock_step(cell)
    if isinstance(cell, tuple(_STOCK)):
        return "is a subclass of a stock cell (subclass ours of the same name to have it fused)"
    return "is not a `kg.Cell`, so its `call` runs as it is written"


def state_names(cell: Any, count: int) -> tuple[str, ...]:
    """Names for the `count` parts of any cell's state."""
    declared = getattr(_STOCK.get(type(cell), cell), "states", None)
    if isinstance(declared, tuple) and len(declared) == count:
        return tuple(declared)
    if count == 2 and "LSTM" in "".join(kind.__name__ for kind in type(cell).__mro__):
        return ("h", "c")
    return ("h", *(f"s{index}" for index in range(1, count)))
