"""The graph of one step, for one example: shapes have no batch axis.

Nodes are interned. Equal expressions are one object, so shared work is done once and whole steps
compare by identity. Every value is real; a comparison gives 1 or 0.
"""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from keras_gates.compiler.locks import fork_safe_lock

Shape = tuple[int, ...]
# A "seed" is the gradient of a new state, and a "total" one that is summed over examples and steps.
# A target replaces what it has stored by a "load".
LeafKind = Literal["input", "state", "dropout", "weight", "constant", "seed", "total", "load"]

VIEWS = frozenset({"slice", "reshape", "transpose"})
REDUCTIONS = frozenset({"sum", "max"})
_NOT_ELEMENTWISE = VIEWS | REDUCTIONS | {"leaf", "concatenate", "product"}
_SHARED = frozenset({"weight", "constant", "total"})


class Band(NamedTuple):
    """Columns `start` to `stop` of the step's weight number `weight`, or their transpose."""

    weight: int
    rows: int
    start: int
    stop: int
    transposed: bool = False

    @property
    def columns(self) -> int:
        return self.stop - self.start


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`op` applied to `args`. `label` is the op's setting, such as its axis or its band.

    `sources` holds the kinds of leaf that the value depends on.
    """

    op: str
    args: tuple["Node", ...]
    shape: Shape
    label: Any
    sources: frozenset[str]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_elementwise(self) -> bool:
        return self.op not in _NOT_ELEMENTWISE

    @property
    def is_shared(self) -> bool:
        """Whether it is the same for every example at every step."""
        return self.sources <= _SHARED

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}" + ("" if self.label is None else f" {self.label}")

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("less", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("less", other, self)


Operand = Node | float

_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()  # or two threads could each make a node of their own


def _node(op: str, args: Sequence[Node], shape: Shape, label: Hashable = None, *own: str) -> Node:
    sources = frozenset(own).union(*(arg.sources for arg in args))
    node = Node(op, tuple(args), tuple(shape), label, sources)
    with _interning:
        return _nodes.setdefault((op, node.args, node.shape, label), node)


def leaf(source: LeafKind, index: Hashable, shape: Shape = ()) -> Node:
    return _node("leaf", (), shape, (source, index), source)


def literal(value: float) -> Node:
    return _node("literal", (), (), float(value))


def zeros(shape: Shape) -> Node:
    return broadcast(literal(0), shape)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise op, named and broadcast as in NumPy."""
    args = [x if isinstance(x, Node) else literal(x) for x in operands]
    shapes = {arg.shape for arg in args if arg.shape}
    return _node(op, args, shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    return apply("where", condition, then, otherwise)


def broadcast(x: Node, shape: Shape) -> Node:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"Shape {x.shape} can't be broadcast to {shape}.")
    return x if x.shape == shape else _node("broadcast", [x], shape)


def reshape(x: Node, shape: Shape) -> Node:
    if math.prod(shape) != x.size:
        raise ValueError(f"Shape {x.shape} can't be made {shape}.")
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == shape else _node("reshape", [x], shape)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    shape, moved = tuple(x.shape[a] for a in axes), [a for a in axes if x.shape[a] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return _node("transpose", [x], shape, tuple(axes))


def reduce(op: str, x: Node, axes: Iterable[int]) -> Node:
    """A "sum" or a "max". Its axes stay, with a length of 1."""
    axes = tuple(sorted({axis for axis in axes if x.shape[axis] > 1}))
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return _node(op, [x], shape, axes) if axes else x


def slice_(x: Node, axis: int, start: int, stop: int) -> Node:
    shape = with_length(x.shape, axis, stop - start)
    if shape == x.shape:
        return x
    if x.op == "broadcast" and not x.args[0].shape:
        return broadcast(x.args[0], shape)
    if x.op == "slice" and x.label[0] == axis:
        return slice_(x.args[0], axis, x.label[1] + start, x.label[1] + stop)
    if x.op == "concatenate" and x.label == axis:
        met = [(piece, a, b) for piece, a, b in pieces(x) if a < stop and start < b]
        return concatenate(
            [slice_(p, axis, max(start, a) - a, min(stop, b) - a) for p, a, b in met], axis
        )
    return _node("slice", [x], shape, (axis, start, stop))


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    if len({with_length(part.shape, axis, 0) for part in parts}) != 1:
        raise ValueError(f"Shapes {[part.shape for part in parts]} can't be joined.")
    joined: list[Node] = []
    for part in parts:
        for piece in part.args if part.op == "concatenate" and part.label == axis else [part]:
            if joined and _continues(joined[-1], piece, axis):
                joined[-1] = slice_(piece.args[0], axis, joined[-1].label[1], piece.label[2])
            elif piece.size:
                joined.append(piece)
    if len(joined) == 1:
        return joined[0]
    shape = with_length(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return _node("concatenate", joined, shape, axis)


def _continues(first: Node, second: Node, axis: int) -> bool:
    if not (first.op == second.op == "slice" and first.args == second.args):
        return False
    return first.label[0] == second.label[0] == axis and first.label[2] == second.label[1]


def pieces(joined: Node) -> Iterator[tuple[Node, int, int]]:
    """What a concatenation joins, each with where it starts and stops."""
    stops = itertools.accumulate(piece.shape[joined.label] for piece in joined.args)
    for piece, stop in zip(joined.args, stops, strict=True):
        yield piece, stop - piece.shape[joined.label], stop


def product(vector: Node, band: Band, addend: Node | None = None) -> Node:
    """vector · band + addend."""
    depth, width = (band.columns, band.rows) if band.transposed else (band.rows, band.columns)
    if vector.shape != (depth,):
        raise ValueError(f"Shape {vector.shape} can't be multiplied by {(depth, width)}.")
    return _node("product", [vector, addend or zeros((width,))], (width,), band, "matrix")


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def with_args(node: Node, args: Sequence[Node]) -> Node:
    """The same op on other arguments, of the same shapes."""
    if tuple(args) == node.args:
        return node
    if node.op == "slice":
        return slice_(args[0], *node.label)
    if node.op == "concatenate":
        return concatenate(args, node.label)
    if node.op == "product":
        return product(args[0], node.label, args[1])
    return _node(node.op, args, node.shape, node.label)


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes under `roots`, each after its arguments. Below a `stop` none is visited."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if node in done:
            continue
        if is_expanded or stop(node):
            done[node] = None
        else:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(done)


def users(roots: Sequence[Node]) -> dict[Node, list[Node | None]]:
    """Who reads each node, once for each reading. None stands for whoever asked for a root."""
    found: dict[Node, list[Node | None]] = {node: [] for node in in_order(roots)}
    for node in found:
        for arg in node.args:
            found[arg].append(node)
    for root in roots:
        found[root].append(None)
    return found


def rewrite(roots: Sequence[Node], rule: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """Replace each node, from the leaves up, by rule(node, node on its replaced arguments)."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        new[node] = rule(node, with_args(node, [new[arg] for arg in node.args]))
    return tuple(new[root] for root in roots)
