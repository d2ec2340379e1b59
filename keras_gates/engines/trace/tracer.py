"""A stand-in for a tensor, which builds the step's graph as it is used.

The graph is for one example, so a tracer refuses whatever would mix the examples of a batch.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from keras_gates.compiler import graph
from keras_gates.compiler.graph import Node
from keras_gates.framework.interception import StandIn

Axes = int | Sequence[int] | None


class Trace(Protocol):
    dtype: str

    def lift(self, value: Any) -> "Tracer":
        """A tracer for a number, an array, a tensor or a variable."""

    def refuse(self, reason: str) -> NoReturn:
        """Give up: the step does something that a graph can't hold."""


def _operator(op: str, swap: bool = False) -> Any:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Tracer(StandIn):
    """`node` for each example if `is_batched`, and otherwise once, as a weight is."""

    def __init__(self, trace: Trace, node: Node, is_batched: bool, is_bool: bool = False) -> None:
        shape = (None, *node.shape) if is_batched else node.shape
        super().__init__(shape, "bool" if is_bool else trace.dtype)
        self.trace, self.node, self.is_batched, self.is_bool = trace, node, is_batched, is_bool

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __eq__ = _operator("equal")
    __hash__ = object.__hash__

    def __neg__(self) -> "Tracer":
        return apply("negative", self)

    def holding(self, node: Node) -> "Tracer":
        return Tracer(self.trace, node, self.is_batched, self.is_bool)

    def as_bool(self, is_bool: bool = True) -> "Tracer":
        return Tracer(self.trace, self.node, self.is_batched, is_bool)

    def axis(self, axis: int) -> int:
        """The node's axis for one of the tensor's."""
        axis = range(self.ndim)[axis] - self.is_batched
        return axis if axis >= 0 else self.refuse_mixing()

    def axes(self, axes: Axes) -> list[int]:
        listed = [axes] if isinstance(axes, int) else range(self.ndim) if axes is None else axes
        return sorted(map(self.axis, listed))

    def refuse_mixing(self) -> NoReturn:
        self.trace.refuse("it mixes the examples of a batch, or moves the batch axis")

    def reshaped(self, shape: Sequence[int | None]) -> "Tracer":
        lengths = [-1 if n is None else int(n) for n in shape]
        if self.is_batched and (lengths.pop(0) != -1 or (-1 in lengths and shape[0] is not None)):
            self.refuse_mixing()
        if -1 not in lengths and np.prod(lengths) != self.node.size and self.is_batched:
            self.refuse_mixing()
        own = np.broadcast_to(0, self.node.shape).reshape(lengths).shape
        return self.holding(graph.reshape(self.node, own))

    def expanded(self, axes: int | Sequence[int]) -> "Tracer":
        listed = [axes] if isinstance(axes, int) else axes
        shape = list(self.shape)
        for axis in sorted(range(self.ndim + len(listed))[a] for a in listed):
            shape.insert(axis, 1)
        return self.reshaped(shape)

    def squeezed(self, axes: Axes) -> "Tracer":
        own = self.axes(axes)
        shape = tuple(n for axis, n in enumerate(self.node.shape) if axis not in own)
        return self.holding(graph.reshape(self.node, shape))

    def transposed(self, axes: Sequence[int]) -> "Tracer":
        return self.holding(
            graph.transpose(self.node, list(map(self.axis, axes[self.is_batched :])))
        )

    def sliced(self, axis: int, part: slice) -> "Tracer":
        if part == slice(None):
            return self
        own = self.axis(axis)
        start, stop, stride = part.indices(self.node.shape[own])
        if stride != 1:
            self.trace.refuse("it takes a slice with a step")
        return self.holding(graph.slice_(self.node, own, start, max(start, stop)))

    def __getitem__(self, key: Any) -> "Tracer":
        keys = list(key) if isinstance(key, tuple) else [key]
        found, axis = self, 0
        for entry in keys:
            if entry is Ellipsis:
                axis += self.ndim - sum(k is not None for k in keys) + 1
            elif entry is None:
                found, axis = found.expanded(axis), axis + 1
            elif isinstance(entry, slice):
                found, axis = found.sliced(axis, entry), axis + 1
            elif isinstance(entry, numbers.Integral) and not isinstance(entry, bool):
                found = found.sliced(axis, slice(entry, int(entry) + 1 or None)).squeezed(axis)
            else:
                self.trace.refuse("it indexes with a list or a tensor")
        return found

    def reduced(self, op: str, axes: Axes, keepdims: bool) -> "Tracer":
        found = self.holding(graph.reduce(op, self.node, self.axes(axes))).as_bool(False)
        return found if keepdims else found.squeezed(axes)


def lifted(values: Sequence[Any]) -> list[Tracer]:
    trace = next(value.trace for value in values if isinstance(value, Tracer))
    return list(map(trace.lift, values))


def apply(op: str, *operands: Any) -> Tracer:
    """One of the graph's elementwise ops. At least one operand is a tracer."""
    args = lifted(operands)
    rank, is_batched = max(arg.ndim for arg in args), any(arg.is_batched for arg in args)

    def node_of(arg: Tracer) -> Node:
        if arg.is_batched:
            return arg.node if arg.ndim == rank else arg.refuse_mixing()
        if is_batched and arg.ndim == rank:
            return arg.squeezed(0).node if arg.shape[0] == 1 else arg.refuse_mixing()
        return arg.node

    trace, node = args[0].trace, graph.apply(op, *map(node_of, args))
    if op in ("less", "less_equal", "equal"):
        return Tracer(trace, node, is_batched, is_bool=True)
    if op == "where":
        return Tracer(trace, node, is_batched, args[1].is_bool and args[2].is_bool)
    if all(arg.is_bool for arg in args):
        trace.refuse("it does arithmetic on truth values alone (cast them first)")
    return Tracer(trace, node, is_batched)
