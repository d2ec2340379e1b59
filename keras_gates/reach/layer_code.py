"""A layer as the line of code that makes it, with some arguments changed and the rest kept."""

import contextlib
import dataclasses
import inspect
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers

import keras_gates as kg
from keras_gates.engines import dispatch
from keras_gates.framework import private
from keras_gates.layers.base import Recurrent

Arguments = dict[str, str | None]  # each as code; None leaves one to its default

_WRAPPERS = (layers.Bidirectional, layers.TimeDistributed)
_SWITCHES = (
    *("return_sequences", "return_state", "go_backwards", "stateful", "unroll"),
    "zero_output_for_mask",
)
_OF_ANY_CELL = {
    f"{weight}_{kind}": module
    for weight in ("kernel", "recurrent", "bias")
    for kind, module in (("regularizer", keras.regularizers), ("constraint", keras.constraints))
}
_SET_BY_BIDIRECTIONAL: Arguments = {"name": None, "zero_output_for_mask": None}


class Unwritable(Exception):
    """The layer's settings can't be read, or can't be written as code."""


@dataclasses.dataclass(frozen=True)
class Change:
    """What is to differ in a cell, or in a layer that has none.

    Attributes:
        into: "GRU" or "LSTM", to take the cell's place with its size, dropout and regularisers.
        ours: a stock recurrent layer becomes our namesake.
    """

    arguments: Arguments = dataclasses.field(default_factory=dict)
    into: str | None = None
    ours: bool = False


Edit = Callable[[keras.Layer], Change]


def outermost(model: keras.Layer, layer: keras.Layer) -> keras.Layer:
    """The wrapper that the user made around `layer`, or else the layer."""
    for wrapper in private.sublayers(model, recursive=True):
        if isinstance(wrapper, _WRAPPERS) and layer in private.sublayers(wrapper):
            return outermost(model, wrapper)
    return layer


def innermost(layer: keras.Layer) -> list[keras.Layer]:
    """What an `Edit` is asked about: the cells of all directions, or the unwrapped layer."""
    if isinstance(layer, layers.Bidirectional):
        return [*innermost(layer.forward_layer), *innermost(layer.backward_layer)]
    if isinstance(layer, layers.TimeDistributed):
        return innermost(layer.layer)
    return dispatch.cells_of(layer) if isinstance(layer, layers.RNN) else [layer]


def code_of(layer: keras.Layer, edit: Edit, outer: Arguments | None = None) -> str:
    """`outer` are arguments of `layer` itself that its wrapper decides."""
    kind, common = type(layer), _common_arguments(layer)
    change, outer = edit(innermost(layer)[0]), outer or {}
    if change.ours and kind.__module__.startswith("keras."):
        kind = getattr(kg, kind.__name__, kind)
    if isinstance(layer, layers.Bidirectional):
        return _bidirectional(layer, kind, edit, common | outer)
    if isinstance(layer, layers.TimeDistributed):
        return _call(kind, code_of(layer.layer, edit), common | outer)
    if _is_given_cells(kind):
        cells = [code_of(cell, edit, {"name": None}) for cell in dispatch.cells_of(layer)]
        return _call(kind, cells[0] if len(cells) == 1 else f"[{', '.join(cells)}]", common | outer)
    if change.into:
        cell, suffix = (layer.cell, "") if isinstance(layer, layers.RNN) else (layer, "Cell")
        arguments = common | _cell_arguments(cell) | change.arguments | outer
        return _call(getattr(kg, change.into + suffix), repr(width_of(cell)), arguments)
    arguments = common | _own_arguments(layer, change) | change.arguments | outer
    return _call(kind, arguments.pop("units", None), arguments)


def _is_given_cells(kind: type) -> bool:
    """As `RNN` is, and not `LSTM`, which makes its own."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__ if base is not Recurrent)
    return next(filter(None, constructors)) is layers.RNN.__init__


def width_of(cell: keras.Layer) -> int:
    return int(keras.tree.flatten(getattr(cell, "output_size", None) or cell.state_size)[0])


def listed(arguments: Arguments) -> list[str]:
    return [f"{name}={code}" for name, code in arguments.items() if code is not None]


def _call(kind: type, first: str | None, arguments: Arguments) -> str:
    """A class of the user's own goes by its bare name."""
    homes = {"keras.layers.": layers, "kg.": kg}.items()
    prefix = next((name for name, home in homes if getattr(home, kind.__name__, None) is kind), "")
    return f"{prefix}{kind.__name__}({', '.join(filter(None, [first, *listed(arguments)]))})"


def _bidirectional(layer: keras.Layer, kind: type, edit: Edit, arguments: Arguments) -> str:
    def direction(inner: keras.Layer, **outer: None) -> str:
        return code_of(inner, edit, _SET_BY_BIDIRECTIONAL | outer)

    forward, backward = layer.forward_layer, layer.backward_layer
    if layer.merge_mode != "concat":
        arguments["merge_mode"] = repr(layer.merge_mode)
    if direction(forward, go_backwards=None) != direction(backward, go_backwards=None):
        arguments["backward_layer"] = direction(backward)
    return _call(kind, direction(forward), arguments)


def _common_arguments(layer: keras.Layer) -> Arguments:
    """Those that layers of many classes take, read without `get_config`."""
    found: Arguments = {"name": repr(layer.name)}
    if isinstance(layer, layers.RNN):
        found |= {name: "True" for name in _SWITCHES if getattr(layer, name)}
    if isinstance(layer, Recurrent | kg.Bidirectional):
        found["engine"] = None if layer.engine == "auto" else repr(layer.engine)
    if not layer.trainable:
        found["trainable"] = "False"
    if not layer.dtype_policy.name == keras.config.dtype_policy().name == "float32":
        found["dtype"] = repr(layer.dtype_policy.name)
    return found


def _cell_arguments(cell: keras.Layer) -> Arguments:
    """Those that mean the same in a cell of another class."""
    rates = {name: getattr(cell, name, 0) for name in ("dropout", "recurrent_dropout")}
    found: Arguments = {n: repr(rate) for n, rate in rates.items() if rate and type(rate) is float}
    for name, module in _OF_ANY_CELL.items():
        if value := getattr(cell, name, None):
            with contextlib.suppress(Unwritable), _reading():
                found[name] = _literal(module.serialize(value))
    return found


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Runs the user's `get_config` and constructor, which may raise anything, or draw a seed."""
    state = random.getstate()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise Unwritable from error
    finally:
        random.setstate(state)


def _own_arguments(layer: keras.Layer, change: Change) -> Arguments:
    """Those that a new layer of its class wouldn't have anyway, found by making one."""
    with _reading():
        kind, config = type(layer), layer.get_config()
        if any(code is not None and name not in config for name, code in change.arguments.items()):
            raise Unwritable
        _, *parameters = inspect.signature(kind.__init__).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = {p.name for p in named if p.default is p.empty} | ({"units"} & set(config))
        given = {name: config[name] for name in config if name in {"name", *required}}

        def differing() -> dict[str, Any]:
            usual = kind(**given).get_config()
            return {n: v for n, v in config.items() if n != "dtype" and v != usual.get(n)}

        # Plain values first, since a cell may derive its initialisers from them.
        given |= {name: value for name, value in differing().items() if not isinstance(value, dict)}
        given |= differing()
        return {name: _literal(v) for name, v in given.items() if name not in change.arguments}


def _literal(value: Any) -> str:
    """A value of a config as code."""
    if not (isinstance(value, dict) and "class_name" in value):
        if any(not isinstance(v, str | int | float | None) for v in keras.tree.flatten(value)):
            raise Unwritable
        return repr(value)
    name, config, module = value["class_name"], value["config"], value.get("module") or ""
    if name == "__tuple__":
        return repr(tuple(config["value"]))
    if name.startswith("__") or "trainable" in config:  # a lambda, an array or a whole layer
        raise Unwritable
    prefix = f"{module}." if module.split(".")[0] == "keras" else ""
    if name == "function":
        return prefix + str(config).split(">")[-1]  # without the package that registered it
    prefix = "kg." if module.startswith("keras_gates") else prefix
    arguments = {key: None if v is None else _literal(v) for key, v in config.items()}
    return f"{prefix}{name}({', '.join(listed(arguments))})"
