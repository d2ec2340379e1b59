"""Reads the commonest updates without TensorFlow, from the graph of Keras' symbolic tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_gates.engines.fused.expression import Expr, apply, leaf

_OPS = ("add", "subtract", "multiply", "negative", "sigmoid", "tanh")


class Unfusable(Exception):
    """The function does something that the kernels can't. The message says what."""


def trace(
    function: Callable[..., Sequence[Any]], leaves: list[list[Expr]], cell: Any, dtype: str
) -> tuple[tuple[Expr, ...], list[float]]:
    groups = [[keras.KerasTensor((None, cell.units), dtype) for _ in group] for group in leaves]
    known = dict(zip(map(id, keras.tree.flatten(groups)), sum(leaves, []), strict=True))  # noqa: RUF017
    constants: list[float] = []

    def read(value: Any) -> Expr:
        if isinstance(value, int | float):
            constants.append(value)
            return leaf("constant", len(constants) - 1)
        if id(value) not in known:
            operation = value._keras_history.operation
            arguments = operation._inbound_nodes[0].arguments.args
            if (name := type(operation).__name__.lower()) == "cast" and value.dtype == dtype:
                return read(arguments[0])
            if name not in _OPS:
                raise Unfusable(f"it uses {name}")
            known[id(value)] = apply(name, *map(read, arguments))
        return known[id(value)]

    try:
        return tuple(map(read, function(*groups))), constants
    except (TypeError, ValueError, AttributeError) as error:
        raise Unfusable(f"tracing it raised {type(error).__name__}") from error
