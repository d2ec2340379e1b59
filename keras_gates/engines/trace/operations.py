"""Keras' ops on tracers, by the name of their class. Each is handed the op, then its arguments."""

import functools
import itertools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_gates.compiler import graph
from keras_gates.engines.trace.tracer import Axes, Tracer, apply, lifted

Op = Any  # a `keras.Operation`, whose attributes are the settings

where = functools.partial(apply, "where")


def _truth(x: Tracer) -> Tracer:
    return x if x.is_bool else _not(x == 0)


def _not(x: Tracer) -> Tracer:
    return where(x, 0, 1).as_bool()


def _pick(first: Tracer, a: Tracer, b: Tracer) -> Tracer:
    """As in TensorFlow, a NaN on either side wins and ties send the gradient to `a`."""
    return where(first, a, where(a == a, b, a))


def _maximum(a: Any, b: Any) -> Tracer:
    a, b = lifted([a, b])
    return _pick(a >= b, a, b)


def _minimum(a: Any, b: Any) -> Tracer:
    a, b = lifted([a, b])
    return _pick(a <= b, a, b)


def _power(base: Any, exponent: Any) -> Tracer:
    if isinstance(exponent, int | float) and exponent in (0, 1, 2, 3, 4):
        return functools.reduce(operator.mul, [base] * int(exponent) or [_filled(base, 1)])
    return apply("power", base, exponent)


def _divide_no_nan(a: Any, b: Any) -> Tracer:
    a, b = lifted([a, b])
    return where(b == 0, 0, a / where(b == 0, 1, b))


def _logaddexp(a: Any, b: Any) -> Tracer:
    a, b = lifted([a, b])
    larger, smaller = where(a >= b, a, b), where(a >= b, b, a)
    is_infinite = apply("abs", larger) == math.inf  # where the difference may be NaN
    return larger + apply("softplus", where(is_infinite, -math.inf, smaller - larger))


def _sign(x: Tracer) -> Tracer:
    return apply("stop_gradient", where(x > 0, 1, where(x < 0, -1, x)))


def _rsqrt(x: Tracer) -> Tracer:
    return apply("divide", 1, apply("sqrt", x))


def _length(squares: Tracer) -> Tracer:
    """The square root, with a slope of 0 at 0, where every state starts, and not NaN."""
    return where(squares == 0, 0, apply("sqrt", where(squares == 0, 1, squares)))


def _relu6(x: Tracer) -> Tracer:
    return where(x <= 0, 0, where(x >= 6, 6, x))


def _elu(x: Tracer, alpha: float) -> Tracer:
    return where(x > 0, x, apply("expm1", where(x > 0, 0, x)) * alpha)


def _gelu(op: Op, x: Tracer) -> Tracer:
    if op.approximate:
        return x * 0.5 * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * apply("erfc", x * -math.sqrt(0.5))


def _round(op: Op, x: Tracer) -> Tracer:
    return apply("round", x * 10.0**op.decimals) / 10.0**op.decimals


def _cast(op: Op, x: Tracer) -> Tracer:
    if op.dtype == "bool":
        return _truth(x)
    if op.dtype not in (None, x.trace.dtype):
        x.trace.refuse(f"it computes in {op.dtype} beside {x.trace.dtype}")
    return x if op.dtype is None else x.as_bool(False)


def _filled(x: Tracer, value: float) -> Tracer:
    return x.holding(graph.broadcast(x.trace.lift(value).node, x.node.shape))


def _select(conditions: Sequence[Any], choices: Sequence[Any], default: Any) -> Tracer:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = where(condition, choice, default)
    return default


def _broadcast_to(op: Op, x: Tracer) -> Tracer:
    is_batched = op.shape[0] is None
    ones = graph.broadcast(graph.literal(1), tuple(op.shape[is_batched:]))
    if x.is_batched and not is_batched:
        x.refuse_mixing()
    return (x * Tracer(x.trace, ones, is_batched)).as_bool(x.is_bool)


def _concatenate(values: Sequence[Any], axis: int) -> Tracer:
    parts = lifted(values)
    if len({part.is_batched for part in parts}) > 1:
        parts[0].refuse_mixing()
    joined = parts[0].holding(graph.concatenate([p.node for p in parts], parts[0].axis(axis)))
    return joined.as_bool(all(part.is_bool for part in parts))


def _split(x: Tracer, cuts: int | Sequence[int], axis: int) -> list[Tracer]:
    length = x.node.shape[x.axis(axis)]
    if isinstance(cuts, int):
        np.split(np.empty(length), cuts)  # which refuses unequal parts
        cuts = range(length // cuts, length, length // cuts)
    return [x.sliced(axis, slice(a, b)) for a, b in itertools.pairwise([0, *cuts, length])]


def _swapaxes(x: Tracer, first: int, second: int) -> Tracer:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.transposed(axes)


def _max(op: Op, x: Tracer) -> Tracer:
    largest = x.reduced("max", op.axis, op.keepdims)
    return largest if op.initial is None else _maximum(largest, op.initial)


def _mean(x: Tracer, axes: Axes, keepdims: bool = True) -> Tracer:
    count = math.prod(x.node.shape[axis] for axis in x.axes(axes))
    return x.reduced("sum", axes, keepdims) * (1 / count)


def _variance(x: Tracer, axes: Axes, keepdims: bool = True) -> Tracer:
    centred = x - _mean(x, axes)
    return _mean(centred * centred, axes, keepdims)


def _normalize(op: Op, x: Tracer) -> Tracer:
    if op.order != 2:
        x.trace.refuse(f"it normalises with order={op.order}")
    return x * _rsqrt(_maximum((x * x).reduced("sum", op.axis, True), _epsilon(op) ** 2))


def _norm(op: Op, x: Tracer) -> Tracer:
    if op.ord not in (None, 2) or len(x.axes(op.axis)) > 1:
        x.trace.refuse("it takes a norm other than a vector's length")
    return _length((x * x).reduced("sum", op.axis, op.keepdims))


def _layer_norm(op: Op, x: Tracer, gamma: Any = None, beta: Any = None) -> Tracer:
    axes = x.axes(op.axis)
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.node.shape)]

    def aligned(weight: Any) -> Tracer:
        own = x.trace.lift(weight)
        return own if own.ndim == x.ndim or axes == x.axes(-1) else own.reshaped(shape)

    centred = x if op.rms_scaling else x - _mean(x, op.axis)
    y = centred * _rsqrt(_variance(x, op.axis) + _epsilon(op))
    y = y if gamma is None else y * aligned(gamma)
    return y if beta is None or op.rms_scaling else y + aligned(beta)


def _rms_norm(op: Op, x: Tracer, scale: Any = None) -> Tracer:
    y = x * _rsqrt(_mean(x * x, op.axis) + _epsilon(op))
    return y if scale is None else y * scale


def _epsilon(op: Op) -> float:
    return keras.config.epsilon() if op.epsilon is None else op.epsilon


def _below_largest(x: Tracer, axes: Axes) -> tuple[Tracer, Tracer]:
    """x less its largest entry, and the sum of the exponentials of that."""
    shifted = x - apply("stop_gradient", x.reduced("max", axes, True))
    return shifted, apply("exp", shifted).reduced("sum", axes, True)


def _softmax(op: Op, x: Tracer) -> Tracer:
    shifted, total = _below_largest(x, op.axis)
    return apply("exp", shifted) / total


def _log_softmax(op: Op, x: Tracer) -> Tracer:
    shifted, total = _below_largest(x, op.axis)
    return shifted - apply("log", total)


def _matmul(a: Any, b: Any) -> Tracer:
    a, b = lifted([a, b])
    if b.ndim == 1:
        return (a * b).reduced("sum", -1, False)
    if a.is_batched and a.ndim == 2 and not b.is_batched and (band := _band(b.node)):
        return a.holding(graph.product(a.node, band)).as_bool(False)
    if a.ndim == 1:
        return (a[:, None] * b).reduced("sum", -2, False)
    if b.ndim == 2:
        return (a[..., None] * b).reduced("sum", -2, False)
    return (a[..., None] * b[..., None, :, :]).reduced("sum", -2, False)


def _band(matrix: graph.Node) -> graph.Band | None:
    """The band of a matrix that is a weight or some of its columns, and otherwise None."""
    is_slice = matrix.op == "slice" and matrix.label[0] == 1
    weight = matrix.args[0] if is_slice else matrix
    if weight.op != "leaf" or len(weight.shape) != 2:
        return None
    start = matrix.label[1] if is_slice else 0
    return graph.Band(weight.label[1], weight.shape[0], start, start + matrix.shape[1])


def _einsum(op: Op, *operands: Any) -> Tracer:
    args, (inputs, arrow, output) = lifted(operands), op.subscripts.replace(" ", "").partition("->")
    terms, spare = inputs.split(","), [c for c in string.ascii_letters if c not in op.subscripts]
    hidden = [  # how many axes each "..." stands for
        arg.ndim - len(term.replace("...", "")) for arg, term in zip(args, terms, strict=True)
    ]
    terms = [t.replace("...", "".join(spare[:n][::-1])) for t, n in zip(terms, hidden, strict=True)]
    output = output.replace("...", "".join(spare[: max(hidden)][::-1]))
    if not arrow or any(len(set(term)) < len(term) for term in terms):
        args[0].trace.refuse("it has an einsum without `->`, or one that takes a diagonal")
    if list(map(len, [*terms, output])) == [2, 2, 2] and args[0].is_batched:  # "bi,ij->bj"?
        (batch, inner), (row, column) = terms
        if inner == row and output == batch + column and not args[1].is_batched:
            return _matmul(*args)

    # The loops follow the layout of whichever is largest, so that it is read in order.
    largest = max([*terms, output], key=len)
    order = list(
        dict.fromkeys([output[0], *(c for c in "".join(terms) if c not in largest), *largest])
    )
    factors = [
        arg.transposed([term.index(c) for c in order if c in term]).expanded(
            [axis for axis, c in enumerate(order) if c not in term]
        )
        for arg, term in zip(args, terms, strict=True)
    ]
    summed = [axis for axis, c in enumerate(order) if c not in output]
    kept = [c for c in order if c in output]
    total = functools.reduce(operator.mul, factors).reduced("sum", summed, False)
    return total.transposed(list(map(kept.index, output)))


def _primitive(name: str) -> Callable[..., Tracer]:
    return lambda op, *args: apply(name, *args)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *args: function(*args)


_PRIMITIVES = {
    "Abs": "abs", "Absolute": "abs", "Add": "add", "Ceil": "ceil", "Cos": "cos", "Divide": "divide",
    "Equal": "equal", "Erf": "erf", "Erfc": "erfc", "Exp": "exp", "Expm1": "expm1",
    "Fabs": "abs", "Floor": "floor", "Less": "less", "LessEqual": "less_equal", "Log": "log",
    "Log1p": "log1p", "Multiply": "multiply", "Negative": "negative", "Sigmoid": "sigmoid",
    "Sin": "sin", "Softplus": "softplus", "Sqrt": "sqrt", "StopGradient": "stop_gradient",
    "Subtract": "subtract", "Tanh": "tanh", "TrueDivide": "divide", "Where": "where",
}  # fmt: skip

_WITHOUT_SETTINGS: dict[str, Callable[..., Any]] = {
    "Copy": lambda x: x,
    "Cosh": lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "DivideNoNan": _divide_no_nan,
    "Exp2": lambda x: apply("exp", x * math.log(2)),
    "Greater": lambda a, b: apply("less", b, a),
    "GreaterEqual": lambda a, b: apply("less_equal", b, a),
    "HardSigmoid": lambda x: _relu6(x + 3) / 6,
    "HardSilu": lambda x: x * (_relu6(x + 3) / 6),
    "HardTanh": lambda x: _maximum(_minimum(x, 1), -1),
    "Heaviside": lambda x, at_zero: where(x == 0, at_zero, _maximum(_sign(x), 0)),
    "Isfinite": lambda x: apply("abs", x) < math.inf,
    "Isinf": lambda x: apply("abs", x) == math.inf,
    "Isnan": lambda x: _not(x == x),
    "Log2": lambda x: apply("log", x) / math.log(2),
    "Log10": lambda x: apply("log", x) / math.log(10),
    "Logaddexp": _logaddexp,
    "LogicalAnd": lambda a, b: _truth(where(a, b, 0)),
    "LogicalNot": _not,
    "LogicalOr": lambda a, b: _truth(where(a, 1, b)),
    "LogicalXor": lambda a, b: _not(operator.eq(*map(_truth, lifted([a, b])))),
    "LogSigmoid": lambda x: -apply("softplus", -x),
    "Matmul": _matmul,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "NotEqual": lambda a, b: _not(apply("equal", a, b)),
    "Power": _power,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: where(x <= 0, 0, x),
    "Relu6": _relu6,
    "Rsqrt": _rsqrt,
    "Select": _select,
    "Selu": lambda x: where(x == 0, x, _elu(x, 1.6732632423543772)) * 1.0507009873554805,
    "Sign": _sign,
    "Silu": lambda x: x * apply("sigmoid", x),
    "Sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "SparsePlus": lambda x: where(x <= -1, 0, where(x < 1, (x + 1) * (x + 1) / 4, x)),
    "SparseSigmoid": lambda x: where(x <= -1, 0, where(x >= 1, 1, 0.5 * (x + 1))),
    "Square": lambda x: x * x,
    "TanhShrink": lambda x: x - apply("tanh", x),
    "Trunc": lambda x: where(x < 0, apply("ceil", x), apply("floor", x)),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _primitive(op) for name, op in _PRIMITIVES.items()},
    **{name: _plain(function) for name, function in _WITHOUT_SETTINGS.items()},
    "Array": _cast,
    "BroadcastTo": _broadcast_to,
    "Cast": _cast,
    "Celu": lambda op, x: _elu(x / op.alpha, 1) * op.alpha,
    "Clip": lambda op, x: _maximum(_minimum(x, op.x_max), op.x_min),
    "Concatenate": lambda op, parts: _concatenate(parts, op.axis),
    "ConvertToTensor": _cast,
    "Einsum": _einsum,
    "Elu": lambda op, x: _elu(x, op.alpha),
    "ExpandDims": lambda op, x: x.expanded(op.axis),
    "FullLike": lambda op, x, value: _cast(op, _filled(x, value)),
    "Gelu": _gelu,
    "HardShrink": lambda op, x: where(apply("abs", x) > op.threshold, x, 0),
    "LayerNorm": _layer_norm,
    "LeakyRelu": lambda op, x: where(x > 0, x, x * op.negative_slope),
    "LogSoftmax": _log_softmax,
    "Max": _max,
    "Mean": lambda op, x: _mean(x, op.axis, op.keepdims),
    "Moments": lambda op, x: (_mean(x, op.axes, op.keepdims), _variance(x, op.axes, op.keepdims)),
    "Norm": _norm,
    "Normalize": _normalize,
    "OnesLike": lambda op, x: _cast(op, _filled(x, 1)),
    "ReLU": lambda op, x: op.call(x),
    "Reshape": lambda op, x: x.reshaped(op.newshape),
    "RMSNorm": _rms_norm,
    "Round": _round,
    "Softmax": _softmax,
    "SoftShrink": lambda op, x: where(
        x > op.threshold, x - op.threshold, where(x < -op.threshold, x + op.threshold, 0)
    ),
    "Split": lambda op, x: _split(x, op.indices_or_sections, op.axis),
    "Squareplus": lambda op, x: (x + apply("sqrt", x * x + op.b)) / 2,
    "Squeeze": lambda op, x: x.squeezed(op.axis),
    "Stack": lambda op, parts: _concatenate([p.expanded(op.axis) for p in lifted(parts)], op.axis),
    "Std": lambda op, x: _length(_variance(x, op.axis, op.keepdims)),
    "Sum": lambda op, x: x.reduced("sum", op.axis, op.keepdims),
    "Swapaxes": lambda op, x: _swapaxes(x, op.axis1, op.axis2),
    "Threshold": lambda op, x: where(x > op.threshold, x, op.default_value),
    "Transpose": lambda op, x: x.transposed(op.axes or range(x.ndim)[::-1]),
    "Unstack": lambda op, x: [p.squeezed(op.axis) for p in _split(x, x.shape[op.axis], op.axis)],
    "Var": lambda op, x: _variance(x, op.axis, op.keepdims),
    "ZerosLike": lambda op, x: _cast(op, _filled(x, 0)),
}

# The activations that `diagnose` looks for, and whether each stays between 0 and 1.
ACTIVATIONS = {"Sigmoid": True, "HardSigmoid": True} | dict.fromkeys(
    ("Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus", "Softsign", "Tanh"), False
)
