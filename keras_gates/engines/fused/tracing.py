"""Reads an elementwise function as scalar expressions, from the TensorFlow graph that it traces to.

Keras builds its many ops and activations from a few TensorFlow ones, so a short table covers them,
and with them whatever users compose or write in TensorFlow directly.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gates.engines.fused.expression import Expr, apply, constant, leaf, sign, where
from keras_gates.engines.fused.symbolic import Unfusable
from keras_gates.errors import InputError
from keras_gates.framework import private


def _is_nan(x: Expr) -> Expr:
    return apply("logical_not", apply("equal", x, x))


def _pick(first: Expr, a: Expr, b: Expr) -> Expr:
    """As in TensorFlow, a NaN on either side wins and ties send the gradient to `a`."""
    return where(apply("logical_or", first, _is_nan(a)), a, b)


def _elu(x: Expr, alpha: float = 1) -> Expr:
    return where(x >= 0, x, apply("expm1", where(x >= 0, 0, x)) * alpha)


_PRIMITIVES = {
    "Abs": "abs", "Add": "add", "AddV2": "add", "Ceil": "ceil", "Cos": "cos", "Equal": "equal",
    "Erf": "erf", "Erfc": "erfc", "Exp": "exp", "Expm1": "expm1", "Floor": "floor", "Less": "less",
    "LessEqual": "less_equal", "Log": "log", "Log1p": "log1p", "LogicalAnd": "logical_and",
    "LogicalNot": "logical_not", "LogicalOr": "logical_or", "Mul": "multiply", "Neg": "negative",
    "RealDiv": "divide", "Round": "round", "SelectV2": "where", "Sigmoid": "sigmoid", "Sin": "sin",
    "Softplus": "softplus", "Sqrt": "sqrt", "StopGradient": "stop_gradient", "Sub": "subtract",
    "Tanh": "tanh",
}  # fmt: skip

_COMPOSITES: dict[str, Callable[..., Expr]] = {
    "AddN": lambda *terms: functools.reduce(operator.add, terms),
    "Cosh": lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "DivNoNan": lambda a, b: where(zero := apply("equal", b, 0), 0, a / where(zero, 1, b)),
    "Elu": _elu,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Identity": lambda x: x,
    "IsFinite": lambda x: apply("abs", x) < np.inf,
    "IsNan": _is_nan,
    "Maximum": lambda a, b: _pick(a >= b, a, b),
    "Minimum": lambda a, b: _pick(a <= b, a, b),
    "NotEqual": lambda a, b: apply("logical_not", apply("equal", a, b)),
    "Reciprocal": lambda x: constant(1) / x,
    "Relu": lambda x: where(x <= 0, 0, x),
    "Relu6": lambda x: where(x <= 0, 0, where(x >= 6, 6, x)),
    "Rsqrt": lambda x: constant(1) / apply("sqrt", x),
    "Selu": lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805,
    "Sign": sign,
    "Sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
}


def trace(
    function: Callable[..., Sequence[Any]], leaves: list[list[Expr]], cell: Any, dtype: str
) -> tuple[tuple[Expr, ...], list[float]]:
    """Call the cell's `function` with a list of (batch, units) tensors for each list of `leaves`.

    Returns its results, and the numbers that the leaves ("constant", n) in them stand for.
    """
    with private.scratch_graph() as graph:
        placeholder = _placeholders(graph, dtype, cell.units)
        groups = [[placeholder() for _ in group] for group in leaves]
        try:
            results = list(map(graph.capture, function(*groups)))
        except InputError:
            raise
        except Exception as error:  # a real mistake is raised again by the portable engine
            cause = str(error).partition("\n")[0]
            raise Unfusable(f"tracing it raised {type(error).__name__} ({cause})") from error
        finally:
            adds_loss = private.withdraw_losses(cell, graph)
        if adds_loss:
            raise Unfusable("it adds a loss")
        if graph.captures or private.has_side_effects(graph):
            raise Unfusable(
                "it reads a variable, a tensor or random numbers beside its arguments "
                "(declare per-unit weights in `unit_weights`)"
            )
        arguments = zip(itertools.chain(*groups), itertools.chain(*leaves), strict=True)
        reader = _Reader({tensor.name: expr for tensor, expr in arguments}, dtype)
        return tuple(map(reader.read, results)), list(reader.constants.values())


def _placeholders(graph: tf.Graph, dtype: str, units: int) -> Callable[[], tf.Tensor]:
    """Made directly, since TensorFlow's own function would take a third of the whole trace."""
    kind, value = tf.as_dtype(dtype), tf.compat.v1.AttrValue
    shape = tf.TensorShape((None, units)).as_proto()
    attrs = {"dtype": value(type=kind.as_datatype_enum), "shape": value(shape=shape)}
    return lambda: graph.create_op("Placeholder", [], [kind], attrs=attrs).outputs[0]


class _Reader:
    """Each number in the graph becomes a leaf, so that another value needs no other kernel."""

    def __init__(self, arguments: dict[str, Expr], dtype: str) -> None:
        self.known, self.dtype = arguments, tf.as_dtype(dtype)
        self.constants: dict[Expr, float] = {}

    def read(self, tensor: tf.Tensor) -> Expr:
        if (name := tensor.name) not in self.known:
            self.known[name] = self._translate(tensor)
        return self.known[name]

    def _translate(self, tensor: tf.Tensor) -> Expr:
        op, kind, read = tensor.op, tensor.op.type, self.read
        if kind == "Const":
            return self._constant(tensor)
        if tensor.dtype not in (self.dtype, tf.bool):
            raise Unfusable(f"it computes in {tensor.dtype.name} beside {self.dtype.name}")
        if kind in _PRIMITIVES:
            return apply(_PRIMITIVES[kind], *map(read, op.inputs))
        if kind in _COMPOSITES:
            return _COMPOSITES[kind](*map(read, op.inputs))
        if kind == "Pow":
            return self._power(*map(read, op.inputs))
        if kind in ("ZerosLike", "OnesLike"):
            return constant(kind == "OnesLike")
        if kind == "Fill":
            return read(op.inputs[1])
        if kind == "BroadcastTo":
            return read(op.inputs[0])
        if kind == "LeakyRelu":
            x = read(op.inputs[0])
            return where(x > 0, x, x * self._number(op.get_attr("alpha")))
        if kind == "Cast":
            x = read(op.inputs[0])
            if op.inputs[0].dtype == tf.bool:
                return where(x, 1, 0)
            return _COMPOSITES["NotEqual"](x, 0) if tensor.dtype == tf.bool else x
        if kind == "IdentityN":
            if not private.has_stock_gradient(op):
                raise Unfusable("it has a custom gradient")
            return read(op.inputs[tensor.value_index])
        raise Unfusable(f"it uses {kind}, which is not among the elementwise ops of the kernels")

    def _constant(self, tensor: tf.Tensor) -> Expr:
        values = np.unique(tf.get_static_value(tensor))
        if len(values) != 1:
            raise Unfusable("it holds an array of constants (return it from `unit_values`)")
        number = self._number(values[0])
        return number > 0 if tensor.dtype == tf.bool else number

    def _number(self, value: float) -> Expr:
        node = leaf("constant", len(self.constants))
        self.constants[node] = float(value)
        return node

    def _power(self, base: Expr, exponent: Expr) -> Expr:
        if (count := self.constants.get(exponent)) in (1, 2, 3, 4):
            return functools.reduce(operator.mul, [base] * int(count))
        return apply("pow", base, exponent)
