"""Scalar expressions and their derivatives.

Nodes are interned: equal expressions are one object, so shared work is emitted once and whole
programs compare by identity. A node lives as long as something uses it.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from keras_gates.compiler.locks import fork_safe_lock


@dataclasses.dataclass(frozen=True, eq=False)
class Expr:
    """`op` applied to `args`. A "constant" or a "leaf" has no arguments, but a `label`."""

    op: str
    args: tuple["Expr", ...]
    label: Any

    def __add__(self, other: "Operand") -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Expr":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Expr":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Expr":
        return apply("divide", self, other)

    def __neg__(self) -> "Expr":
        return apply("negative", self)

    def __lt__(self, other: "Operand") -> "Expr":
        return apply("less", self, other)

    def __le__(self, other: "Operand") -> "Expr":
        return apply("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Expr":
        return apply("less_equal", other, self)


Operand = Expr | float

_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()  # or two threads could each make a node of their own


def _intern(op: str, args: tuple[Expr, ...], label: Any) -> Expr:
    with _interning:
        return _nodes.setdefault((op, args, label), Expr(op, args, label))


def constant(value: float) -> Expr:
    return _intern("constant", (), float(value))


def leaf(kind: str, index: int) -> Expr:
    return _intern("leaf", (), (kind, index))


def apply(op: str, *args: Operand) -> Expr:
    return _intern(op, tuple(a if isinstance(a, Expr) else constant(a) for a in args), None)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return apply("where", condition, then, otherwise)


def sign(x: Expr) -> Expr:
    return apply("stop_gradient", where(x > 0, 1, where(x < 0, -1, x)))


def in_order(roots: Iterable[Expr]) -> list[Expr]:
    """Every node under `roots`, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    new = dict(replacements)
    for node in in_order(roots):
        if node not in new:
            new[node] = apply(node.op, *(new[a] for a in node.args)) if node.args else node
    return tuple(new[root] for root in roots)


def _gauss(x: Expr) -> Expr:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


# op -> the gradients of its arguments, from its own gradient g and its result y. Slopes come from
# the argument where the usual form in y would round to 0 in the tails, where long memory lives.
_PULLBACKS: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b * y)),
    "negative": lambda g, y, x: (-g,),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "abs": lambda g, y, x: (g * sign(x),),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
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
    "pow": lambda g, y, a, b: (
        g * b * apply("pow", a, b - 1),
        g * y * where(a > 0, apply("log", a), 0),
    ),
}
_WITHOUT_GRADIENT = {"constant", "leaf", "stop_gradient", "floor", "ceil", "round"}


def gradients(
    outputs: Sequence[Expr], seeds: Sequence[Expr], inputs: Sequence[Expr]
) -> tuple[Expr, ...]:
    """Reverse-mode differentiation: the gradient of Σ seed·output by each input."""
    totals: dict[Expr, Expr] = {}

    def accumulate(nodes: Sequence[Expr], shares: Sequence[Expr | None]) -> None:
        for node, share in zip(nodes, shares, strict=True):
            if share is not None:
                totals[node] = totals[node] + share if node in totals else share

    accumulate(outputs, seeds)
    for node in reversed(in_order(outputs)):
        if node in totals and node.op not in _WITHOUT_GRADIENT:
            accumulate(node.args, _PULLBACKS[node.op](totals[node], node, *node.args))
    return tuple(totals.get(node, constant(0)) for node in inputs)
