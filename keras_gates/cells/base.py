"""`Cell`, the class to write a cell with."""

import inspect
import keyword
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gates.cells.equations import Equations
from keras_gates.cells.initializers import Chrono
from keras_gates.cells.recurrence import Recurrence
from keras_gates.errors import InputError
from keras_gates.framework import private
from keras_gates.framework.private import DropoutRNNCell, Tensor

_KINDS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_WEIGHT_OPTIONS = [f"{w}_{kind}" for w in ("kernel", "recurrent", "bias") for kind in _KINDS]


class Cell(Equations, keras.Layer, DropoutRNNCell):
    """Subclass this and write one step; `kg.RNN` fuses it, and hooks and reach see inside it.

    Example:
        class MinimalGatedCell(kg.Cell):
            gates = ("f", "h")

            def update(self, x, r, state, w):
                f = ops.sigmoid(x.f + r.f)
                return f * state.h + (1 - f) * ops.tanh(x.h + r.h)

    `update` returns the new states in the order of `states`. Its arguments are named tuples: by
    gate, `x` = input · kernel + bias and `r` = first state · recurrent kernel; the old `state` by
    part; and the per-unit weights `w`.

    A cell that takes its own products writes `step(self, x, state, w)` instead, and returns
    (output, new states). There `x` is the input itself. `w.project(x)` and `w.recur(h, *gates)`
    are the two products above, under dropout, and any other weight is read from `self`.

    Attributes:
        gates: names for the blocks of the kernels and the bias, in the order of their columns.
        states: names for the parts of the state. Default: ("h",).
        state_shapes: part -> its shape after the batch axis, if that isn't (units,).
        outputs: the parts that make an `update`'s output, side by side. Default: the first.
        recurrent: False for a cell without a recurrent kernel, whose `r` is None.
        unit_weights: weights with one entry a unit, as name -> initialiser, or name -> dict of
            arguments to `add_weight`. Override `unit_values` to hand `update` functions of them,
            worked out once a call.
        gate_bias: gate -> a number added to its initial bias.
        readout: an optional method `(outputs, inputs)` of (batch, time, width) tensors, applied to
            all steps after the recurrence. With a further argument `mask`, it is told which of
            them are real.

    Args:
        units: the width of each gate, and by default of each state part.
        **kwargs: `use_bias`, `dropout`, `recurrent_dropout`, `seed`, and the initialisers,
            regularisers and constraints of `keras.layers.LSTMCell`.
    """

    gates: tuple[str, ...] = ("h",)
    recurrent = True
    gate_bias: dict[str, float] = {}
    unit_weights: Any = {}

    def __init__(
        self,
        units: int,
        *,
        use_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = {
            "kernel_initializer": "glorot_uniform",
            "recurrent_initializer": "orthogonal",
            "bias_initializer": "zeros",
        } | {name: kwargs.pop(name) for name in _WEIGHT_OPTIONS if name in kwargs}
        super().__init__(**kwargs)
        self.units, self.use_bias, self.seed = at_least_one("units", units), use_bias, seed
        for name in _WEIGHT_OPTIONS:
            setattr(self, name, _KINDS[name.split("_")[1]].get(options.get(name)))
        if not (0 <= dropout < 1 and 0 <= recurrent_dropout < 1):
            raise InputError(
                "Arguments `dropout` and `recurrent_dropout` must be from 0 to under 1. "
                f"Received: dropout={dropout}, recurrent_dropout={recurrent_dropout}."
            )
        self._check_declarations()
        self.output_size = self.units * len(self.outputs or self.states[:1])
        self.dropout, self.recurrent_dropout = dropout, recurrent_dropout
        self.seed_generator = keras.random.SeedGenerator(seed)

    def _check_declarations(self) -> None:
        for attribute, names in {"gates": self.gates, "states": self.states}.items():
            if not isinstance(names, tuple) or not names or not _are_fields(names):
                raise InputError(
                    f"{type(self).__name__}.{attribute} must be a tuple of distinct Python names, "
                    f'such as ("h",). Received: {names!r}.'
                )
        for attribute, known in {"outputs": self.states, "gate_bias": self.gates}.items():
            if unknown := set(getattr(self, attribute) or ()) - set(known):
                raise InputError(
                    f"{type(self).__name__}.{attribute} names {sorted(unknown)}, "
                    f"which is not among {known}."
                )

    @property
    def state_size(self) -> list[int]:
        """Keras carries each part flat."""
        shapes = dict.fromkeys(self.states, (self.units,)) | dict(self.state_shapes)
        lengths = [shape if isinstance(shape, Sequence) else [0] for shape in shapes.values()]
        if len(shapes) > len(self.states) or not all(n and min(n) >= 1 for n in lengths):
            raise InputError(
                f"{type(self).__name__}.state_shapes must give parts among {self.states} a tuple "
                f"of lengths, such as (heads, width, width). Received: {dict(self.state_shapes)}."
            )
        return list(map(math.prod, lengths))

    def get_initial_state(self, batch_size: int | None = None) -> list[Tensor]:
        return [ops.zeros((batch_size, size), self.compute_dtype) for size in self.state_size]

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = len(self.gates) * self.units
        self.kernel = self.add_matrix("kernel", (input_shape[-1], width), like="kernel")
        self.recurrent_kernel = self.bias = None
        if self.recurrent:
            self.recurrent_kernel = self.add_matrix("recurrent_kernel", (self.units, width))
        if self.use_bias:
            self.bias = self.add_matrix("bias", (width,), like="bias", initializer=self._new_bias)
        if not isinstance(declared := self.unit_weights, dict):
            raise InputError(
                f"{type(self).__name__}.unit_weights must be a dict from name to initialiser, "
                f'such as {{"p": "zeros"}}. Received: {declared!r}.'
            )
        added = {}
        for name, options in declared.items():
            if not isinstance(options, dict):
                options = {"initializer": options}
            added[name] = self.add_weight(shape=(self.units,), name=name, **options)
        self.unit_variables = added
        if type(self).build is Cell.build:  # a `build` of one's own builds its layers, as in Keras
            self._build_inner_layers(input_shape[-1])

    def _build_inner_layers(self, features: int) -> None:
        """By a step that changes nothing. Keras can't load weights into an unbuilt layer."""
        members = keras.tree.flatten(list(vars(self).values()))
        if any(isinstance(member, keras.Layer) and not member.built for member in members):
            with keras.StatelessScope(), private.in_layer_scope(self):
                recurrence = Recurrence.of(self, type(self))
                x = recurrence.prepare(ops.zeros((1, features), self.compute_dtype))
                recurrence.step(x, self.get_initial_state(1))

    def unit_values(self) -> dict[str, Tensor]:
        return {name: self.unit_variables[name] for name in sorted(self.unit_variables)}

    def add_matrix(
        self, name: str, shape: tuple[int, ...], like: str = "recurrent", **overrides: Any
    ) -> keras.Variable:
        """A weight with the initialiser, regulariser and constraint of the one it is `like`."""
        options = {kind: getattr(self, f"{like}_{kind}") for kind in _KINDS} | overrides
        return self.add_weight(shape=shape, name=name, **options)

    def _new_bias(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        offsets = np.repeat([self.gate_bias.get(gate, 0.0) for gate in self.gates], self.units)
        initializer = self.bias_initializer
        if isinstance(initializer, Chrono):
            initializer = initializer.for_gates(self.gates)
        return initializer(shape, dtype) + ops.convert_to_tensor(offsets, dtype)

    def get_config(self) -> dict[str, Any]:
        """Every argument of every constructor, each read from the attribute of its name."""
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, Cell)]
        specs = [inspect.getfullargspec(kind.__init__) for kind in kinds]
        names = [name for spec in specs for name in spec.args[1:] + spec.kwonlyargs]
        saves_its_own = type(self).get_config is not Cell.get_config
        if (lost := [name for name in names if not hasattr(self, name)]) and not saves_its_own:
            raise InputError(
                f"{type(self).__name__} can't be saved or copied without its argument `{lost[0]}`. "
                f"Keep it as `self.{lost[0]}`, or override `get_config`."
            )
        names = [name for name in names if name not in lost]
        config = {name: getattr(self, name) for name in names + _WEIGHT_OPTIONS}
        for name in _WEIGHT_OPTIONS:
            config[name] = _KINDS[name.split("_")[1]].serialize(config[name])
        if "activation" in config:
            config["activation"] = keras.activations.serialize(config["activation"])
        return super().get_config() | config


def at_least_one(name: str, count: int) -> int:
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"Argument `{name}` must be a positive integer. Received: {count!r}.")
    return int(count)


def fixed(values: np.ndarray) -> Any:
    """An initialiser that returns `values`."""
    return lambda shape, dtype=None: ops.convert_to_tensor(values, dtype)


def _are_fields(names: tuple[str, ...]) -> bool:
    valid = (n.isidentifier() and not keyword.iskeyword(n) and n[0] != "_" for n in names)
    return len(set(names)) == len(names) and all(valid)
