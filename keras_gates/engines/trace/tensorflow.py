"""TensorFlow's own elementwise functions on tracers, so that `tf.nn.tanh`, say, is fused too."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from keras import ops, tree

from keras_gates.engines.trace.tracer import Tracer
from keras_gates.framework import private

# Those that take the same arguments as their namesakes in `keras.ops`, in the same order.
_ALIKE = """
    abs add ceil cos cosh divide divide_no_nan elu equal erf erfc exp expm1 floor gelu greater
    greater_equal leaky_relu less less_equal log log1p log_sigmoid logical_and logical_not
    logical_or maximum minimum multiply negative not_equal reciprocal relu relu6 round rsqrt selu
    sigmoid sign sin sinh softplus softsign sqrt square stop_gradient subtract tanh
"""
_FUNCTIONS = {name: getattr(ops, name) for name in _ALIKE.split()} | {
    "add_n": lambda terms: functools.reduce(ops.add, terms),
    "cast": ops.cast,
    "clip_by_value": ops.clip,
    "convert_to_tensor_v2_with_dispatch": lambda x, dtype, hint: ops.convert_to_tensor(x, dtype),
    "div_no_nan": ops.divide_no_nan,
    "identity": ops.copy,
    "is_finite": ops.isfinite,
    "is_nan": ops.isnan,
    "neg": ops.negative,
    "ones_like_v2": lambda x, dtype, layout: ops.ones_like(x, dtype),
    "pow": ops.power,
    "real_div": ops.divide,
    "reciprocal_no_nan": lambda x: ops.divide_no_nan(1, x),
    "scalar_mul_v2": ops.multiply,
    "squared_difference": lambda a, b: ops.square(ops.subtract(a, b)),
    "swish": lambda x, beta: x * ops.sigmoid(beta * x),
    "truediv": ops.divide,
    "where_v2": ops.where,
    "zeros_like_v2": lambda x, dtype, layout: ops.zeros_like(x, dtype),
}


@functools.cache
def accept_tensorflow_functions() -> None:
    private.on_refused_arguments(_as_keras)


def _as_keras(function: Callable[..., Any], args: Any, kwargs: Any) -> Tracer | None:
    known = _FUNCTIONS.get(function.__name__)
    if known is None or not any(isinstance(arg, Tracer) for arg in tree.flatten((args, kwargs))):
        return None
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return known(*(value for name, value in bound.arguments.items() if name != "name"))
