"""Expressions as vector instructions.

Every function keeps its *relative* accuracy in the tails and passes NaN on. Those that share work,
such as a sigmoid and its slope, are written separately; LLVM merges what they repeat.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from keras_gates.compiler.cpu.codegen.ir import Array, Code, Value, Variable
from keras_gates.compiler.graph import Node, in_order

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.42860682030941723212e-6
_EXP_TERMS = {"float32": 7, "float64": 13}
_LOG_TERMS = {"float32": 5, "float64": 11}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients from the constant term up. Estrin's scheme waits for fewer results in turn."""
    terms = list(map(x.like, coefficients))
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms, x = [low + high * x for low, high in pairs] + terms[len(terms) & -2 :], x * x
    return terms[0]


def _bits(x: Value) -> Value:
    width = np.finfo(x.code.dtype).bits
    return x.convert("bitcast", ir.VectorType(ir.IntType(width), x.code.lanes))


def _split_exp(x: Value, halved: bool = False) -> tuple[Value, Value]:
    """(s, p) with exp(x) = s·(1 + p) and s a power of two, or half of that s."""
    info = np.finfo(x.code.dtype)
    bias = info.maxexp - 1 - halved
    x = x.at_least(-bias * math.log(2))  # where s becomes exactly 0
    magic = (
        1.5 * 2.0**info.nmant + bias
    )  # adding it rounds, and leaves s's exponent in the low bits
    shifted = x * math.log2(math.e) + magic
    exponent = shifted - magic
    rest = x + exponent * -_LN2_HIGH + exponent * -_LN2_LOW
    series = [1 / math.factorial(n + 1) for n in range(_EXP_TERMS[x.code.dtype])]
    scale = (_bits(shifted) << info.nmant).convert("bitcast", x.code.vector)
    return scale, rest * _polynomial(rest, series)


def exp(x: Value) -> Value:
    overflow = (np.finfo(x.code.dtype).maxexp + 1) * math.log(2)
    half_scale, p = _split_exp(x.at_most(overflow), halved=True)
    return half_scale * (p * 2 + 2)


def expm1(x: Value) -> Value:
    scale, p = _split_exp(x)
    return (x > 1).pick(exp(x) - 1, scale * p + (scale - 1))


def _decay(x: Value) -> Value:
    """exp(−|x|)."""
    scale, p = _split_exp(-abs(x))
    return scale * p + scale


def sigmoid(x: Value) -> Value:
    e = _decay(x)
    upper = 1 / (e + 1)
    return (x < 0).pick(e * upper, upper)


def sigmoid_slope(x: Value) -> Value:
    e = _decay(x)
    upper = 1 / (e + 1)
    return e * upper * upper


def tanh(x: Value) -> Value:
    scale, p = _split_exp(abs(x) * -2)
    size = (scale * p + (scale - 1)) / (scale * p + scale + 1)
    return x.code.intrinsic("copysign", size.at_least(-1), x)


def tanh_slope(x: Value) -> Value:
    """(1 − |y|)·(1 + |y|) = e·(1 + |y|)², with e = exp(−2|x|)."""
    scale, p = _split_exp(abs(x) * -2)
    above = abs(tanh(x)) + 1
    return (scale * p + scale) * above * above


def log(x: Value) -> Value:
    """With x = m·2^n and m near 1: n·ln 2 + 2·artanh((m − 1) / (m + 1))."""
    code, info = x.code, np.finfo(x.code.dtype)
    exponent = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    m = (_bits(x) - (exponent << info.nmant)).convert("bitcast", code.vector)
    s = (m - 1) / (m + 1)
    series = [2 / (2 * n + 1) for n in range(_LOG_TERMS[code.dtype])]
    n = exponent.convert("sitofp", code.vector)
    finite = n * _LN2_HIGH + (n * _LN2_LOW + s * _polynomial(s * s, series))
    special = x.equals(0).pick(-math.inf, (x < 0).pick(math.nan, x))
    return ((x > 0) & (x < math.inf)).pick(finite, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + (abs(lost) < 1).pick(lost, 0)


def softplus(x: Value) -> Value:
    return x.at_least(0) + log1p(_decay(x))


def maximum(a: Value, b: Value) -> Value:
    return ((a > b) | ~a.equals(a)).pick(a, b)


def _from_c_library(name: str, *args: Value) -> Value:
    """A rarer function, lane by lane."""
    code = args[0].code
    lanes = [code.local_array(code.real, code.lanes) for _ in args]
    for array, arg in zip(lanes, args, strict=True):
        array[0] = arg
    with code.loop(code.lanes) as i:
        c_name = name + "f" * (code.dtype == "float32")
        lanes[0][i] = Value(code, code.call(c_name, [array[i].raw for array in lanes], code.real))
    return lanes[0].vector()


_EMITTERS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "less": lambda a, b: (a < b).pick(a.like(1), 0),
    "less_equal": lambda a, b: (a <= b).pick(a.like(1), 0),
    "equal": lambda a, b: a.equals(b).pick(a.like(1), 0),
    "where": lambda test, a, b: test.equals(0).pick(b, a),  # LLVM joins it with the comparison
    "power": functools.partial(_from_c_library, "pow"),
    "stop_gradient": lambda x: x,
    "sqrt": lambda x: x.code.intrinsic("sqrt", x),
    "floor": lambda x: x.code.intrinsic("floor", x),
    "ceil": lambda x: x.code.intrinsic("ceil", x),
    "round": lambda x: x.code.intrinsic("rint", x),
    **{f.__name__: f for f in (exp, expm1, log, log1p, softplus)},
    **{f.__name__: f for f in (sigmoid, sigmoid_slope, tanh, tanh_slope)},
    **{n: functools.partial(_from_c_library, n) for n in ("sin", "cos", "erf", "erfc")},
}


def evaluate(code: Code, roots: Sequence[Node], loads: Mapping[Any, Value]) -> list[Value]:
    """Emit `roots`, whose leaves are labelled by the keys of `loads`."""
    values: dict[Node, Value] = {}
    for node in in_order(roots):
        if node.op == "leaf":
            values[node] = loads[node.label[1]]
        elif node.op == "literal":
            values[node] = code.constant(node.label, code.vector)
        else:
            values[node] = _EMITTERS[node.op](*(values[arg] for arg in node.args))
    return [values[root] for root in roots]


def norm(array: Array, size: int) -> Value:
    """The Euclidean norm of `size` elements, also where their squares leave the number range."""
    code, info = array.code, np.finfo(array.code.dtype)

    def fold(combine: Callable[..., Value], term: Callable[[Value], Value]) -> Value:
        total = Variable(code.constant(0, code.vector))
        for first, count in code.strips(size):
            total.value = combine(total.value, term(array.strided(first, 1, count)))
        return total.value.fold(combine)

    squares = fold(operator.add, lambda v: v * v)
    result = Variable(code.intrinsic("sqrt", squares))
    with code.when((squares < float(info.tiny / info.eps**2)) | (squares > float(info.max))):
        largest = fold(Value.at_least, abs)
        with code.when((largest > 0) & (largest < math.inf)):
            divisor = largest.splat()
            scaled = fold(operator.add, lambda v: (v / divisor) * (v / divisor))
            result.value = largest * code.intrinsic("sqrt", scaled)
    return result.value
