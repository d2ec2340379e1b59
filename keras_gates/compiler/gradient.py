"""Reverse-mode differentiation of a graph."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from keras_gates.compiler import graph
from keras_gates.compiler.graph import Node, apply, where

WITHOUT_GRADIENT = frozenset(
    {"literal", "leaf", "stop_gradient", "floor", "ceil", "round", "less", "less_equal", "equal"}
)


def _gauss(x: Node) -> Node:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def _of_max(g: Node, y: Node, x: Node) -> tuple[Node]:
    is_largest = apply("equal", x, y)
    return (is_largest * (g / graph.reduce("sum", is_largest, y.label)),)


# op -> the gradients of its arguments, from its own gradient g and its result y. Slopes come from
# the argument where the usual form in y would round to 0 in the tails, where long memory lives.
_PULLBACKS: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b * y)),
    "negative": lambda g, y, x: (-g,),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "abs": lambda g, y, x: (g * where(x > 0, 1, where(x < 0, -1, x)),),
    "sqrt": lambda g, y, x: (where(apply("equal", g, 0), 0, g * 0.5 / y),),  # even where y is 0
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * apply("exp", x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "tanh": lambda g, y, x: (g * apply("tanh_slope", x),),
    "sigmoid": lambda g, y, x: (g * apply("sigmoid_slope", x),),
    "softplus": lambda g, y, x: (g * apply("sigmoid", x),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-(g * apply("sin", x)),),
    "erf": lambda g, y, x: (g * _gauss(x),),
    "erfc": lambda g, y, x: (-(g * _gauss(x)),),
    "power": lambda g, y, a, b: (
        g * b * apply("power", a, b - 1),
        g * y * where(a > 0, apply("log", a), 0),
    ),
    "broadcast": lambda g, y, x: (g,),
    "reshape": lambda g, y, x: (graph.reshape(g, x.shape),),
    "transpose": lambda g, y, x: (graph.transpose(g, np.argsort(y.label).tolist()),),
    "concatenate": lambda g, y, *_: [graph.slice_(g, y.label, a, b) for _, a, b in graph.pieces(y)],
    "sum": lambda g, y, x: (graph.broadcast(g, x.shape),),
    "max": _of_max,
    "product": lambda g, y, *_: (
        graph.product(g, y.label._replace(transposed=not y.label.transposed)),
        g,
    ),
}


def gradients(
    outputs: Sequence[Node],
    seeds: Sequence[Node],
    stop: Callable[[Node], bool] = lambda _: False,
) -> dict[Node, Node]:
    """The gradient of Σ seed·output by each node that it depends on, down to any `stop`.

    A product's band has no node. Its gradient is the outer product of the product's vector and
    the product's own gradient.
    """
    shares: dict[Node, list[Node]] = collections.defaultdict(list)
    slices: dict[Node, list[Node]] = collections.defaultdict(list)
    found: dict[Node, Node] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        shares[output].append(seed)
    for node in reversed(graph.in_order(outputs, stop)):
        if not (terms := shares[node] + _assembled(node, slices[node], found)):
            continue
        g = found[node] = _sum(terms)
        if node.op in WITHOUT_GRADIENT or stop(node):
            continue
        if node.op == "slice":
            slices[node.args[0]].append(node)
            continue
        for arg, share in zip(node.args, _PULLBACKS[node.op](g, node, *node.args), strict=True):
            if share is not None:
                shares[arg].append(_unbroadcast(share, arg))
    return found


def _sum(terms: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def _unbroadcast(share: Node, arg: Node) -> Node:
    lengths = (1,) * (len(share.shape) - len(arg.shape)) + arg.shape
    axes = [axis for axis, length in enumerate(lengths) if length == 1]
    return graph.reshape(graph.reduce("sum", share, axes), arg.shape)


def _assembled(whole: Node, slices: list[Node], found: dict[Node, Node]) -> list[Node]:
    """The gradients of slices put back together, once for each axis that they cut."""
    terms = []
    for axis in sorted({part.label[0] for part in slices}):
        spans = {part.label[1:]: found[part] for part in slices if part.label[0] == axis}
        cuts = sorted({0, whole.shape[axis], *itertools.chain(*spans)})
        parts = []
        for start, stop in itertools.pairwise(cuts):
            met = [
                graph.slice_(g, axis, start - a, stop - a)
                for (a, b), g in spans.items()
                if a <= start < b
            ]
            unread = graph.zeros(graph.with_length(whole.shape, axis, stop - start))
            parts.append(_sum(met or [unread]))
        terms.append(graph.concatenate(parts, axis))
    return terms
