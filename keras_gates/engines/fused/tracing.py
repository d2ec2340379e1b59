"""Reads an elementwise function as scalar expressions, from the TensorFlow graph that it traces to.

Keras builds its many ops and activations from a few TensorFlow ones, so a short table covers them,
and with them whatever users compose or write in TensorFlow directly.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gates.engines.fused.expression import Expr, apply, constant, sign, where
from keras_gates.framework import private


class Unfusable(Exception):
    """The function does something that the kernels can't. The message says what."""


def _is_nan(x: Expr) -> Expr:
    return apply("logical_not", apply("equal", x, x))


def _pick(first: Expr, a: Expr, b: Expr) -> Expr:
    """As in TensorFlow, a NaN on either side wins and ties send the gradient to `a`."""
    return where(apply("logical_or", first, _is_nan(a)), a, b)


def _elu(x: Expr, alpha: float = 1) -> Expr:
    return where(x >= 0, x, apply("expm1", where(x >= 0, 0, x)) * alpha)


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "constant" and exponent.label in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [base] * int(exponent.label))
    return apply("pow", base, exponent)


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
    "Pow": _power,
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
    function: Callable[..., Sequence[Any]], leaves: list[list[Expr]], units: int, dtype: str
) -> tuple[Expr, ...]:
    """Call `function` with a list of (batch, units) tensors for each list of `leaves`."""
    specs = [[tf.TensorSpec((None, units), dtype)] * len(group) for group in leaves]
    with tf.init_scope():
        traced = tf.function(lambda groups: list(function(*groups)), autograph=False)
        graph = traced.get_concrete_function(specs).graph
    if graph.captures or any(op.op_def.is_stateful for op in graph.get_operations()):
        raise Unfusable(
            "it reads a variable, a tensor or random numbers beside its arguments "
            "(declare per-unit weights in `unit_weights`)"
        )
    flat = [expr for group in leaves for expr in group]
    known = {tensor.name: expr for tensor, expr in zip(graph.inputs, flat, strict=True)}

    def read(tensor: tf.Tensor) -> Expr:
        if tensor.name not in known:
            known[tensor.name] = _translate(tensor, read, dtype)
        return known[tensor.name]

    return tuple(map(read, graph.outputs))


def _translate(tensor: tf.Tensor, read: Callable[[tf.Tensor], Expr], dtype: str) -> Expr:
    op, kind = tensor.op, tensor.op.type
    if kind == "Const":
        values = np.unique(tf.get_static_value(tensor))
        if len(values) != 1:
            raise Unfusable("it holds an array of constants (return it from `unit_values`)")
        return constant(values[0]) > 0 if tensor.dtype == tf.bool else constant(values[0])
    if tensor.dtype not in (dtype, tf.bool):
        raise Unfusable(f"it computes in {tensor.dtype.name} beside {dtype}")
    if kind in _PRIMITIVES:
        return apply(_PRIMITIVES[kind], *map(read, op.inputs))
    if kind in _COMPOSITES:
        return _COMPOSITES[kind](*map(read, op.inputs))
    if kind in ("ZerosLike", "OnesLike"):
        return constant(kind == "OnesLike")
    if kind in ("Fill", "BroadcastTo"):
        return read(op.inputs[kind == "Fill"])
    if kind == "LeakyRelu":
        x = read(op.inputs[0])
        return where(x > 0, x, x * op.get_attr("alpha"))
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
