"""One stage of a graph as loops and matrix products, in the order in which they run.

Elementwise work of one shape stays in registers. Memory is used around products and reductions,
and for what is sliced, reshaped or broadcast.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keras_gates.compiler import graph
from keras_gates.compiler.cpu.layout import WORKSPACE, Place, Region, squeezed
from keras_gates.compiler.graph import REDUCTIONS, VIEWS, Band, Node, Shape


class Store(NamedTuple):
    """`value` is a scalar expression in "load" leaves, each of which is labelled by its place.

    A `reduction` combines the values along the axes on which `target` has a stride of 0.
    """

    target: Place
    value: Node
    reduction: str | None = None


class Loop(NamedTuple):
    """Nested loops over `shape`, with vectors along the last axis."""

    shape: Shape
    stores: list[Store]


class Product(NamedTuple):
    """target = addend + vector · band, for all rows at once."""

    target: Place
    addend: Place
    vector: Place
    band: Band


Stage = list[Loop | Product]


def lower(
    writes: Iterable[tuple[Node, Place]], given: Mapping[Node, Place], temporaries: Region
) -> Stage:
    """The stage that writes each node to its place, when those `given` are in memory already."""
    return _Lowering(given, temporaries).run(list(writes))


@dataclasses.dataclass(eq=False)
class _Write:
    """`node` goes to `target`, through `op`: a "store", a "product", or a reduction."""

    op: str
    node: Node
    target: Place
    needs: list["_Write"] = dataclasses.field(default_factory=list)
    reads: dict[Node, Place] = dataclasses.field(default_factory=dict)


_Read = tuple[Place, list[_Write]]  # where a value lies, once these are done


class _Lowering:
    def __init__(self, given: Mapping[Node, Place], temporaries: Region) -> None:
        self.given, self.temporaries = given, temporaries
        self.homes: dict[Node, Place] = {}  # where a node is read from, if it has to be
        self.writes: list[_Write] = []
        self.written: dict[tuple[Node, Place], list[_Write]] = {}
        self.computed: dict[Node, tuple[Loop, Node]] = {}  # in which loop, as which expression

    def run(self, roots: list[tuple[Node, Place]]) -> Stage:
        for node, target in roots:
            self._settle(node, target)
        for node, target in roots:
            self._write(node, target)
        for write in self.writes:  # the list grows as it is read
            self._find_reads(write)
        return [self._fused(group) for group in _in_groups(self.writes)]

    def _parts(self, node: Node, target: Place) -> list[tuple[Node, Place]]:
        """A concatenation or a reshape needs no copy: its arguments are written in its place."""
        if node in self.given:
            return []
        if node.op == "concatenate":
            return [(p, target.sliced(node.label, a, b)) for p, a, b in graph.pieces(node)]
        if node.op == "reshape" and (place := target.reshaped(node.args[0].shape)):
            return [(node.args[0], place)]
        return []

    def _settle(self, node: Node, target: Place) -> None:
        if node.op != "product" or target.is_padded:
            self.homes.setdefault(node, target)
        for part in self._parts(node, target):
            self._settle(*part)

    def _write(self, node: Node, target: Place) -> list[_Write]:
        if self.given.get(node) == target:
            return []
        if parts := self._parts(node, target):
            return [write for part in parts for write in self._write(*part)]
        if (node, target) not in self.written:
            write = _Write("store", node, target)
            if node not in self.given and self.homes.get(node) == target:
                if node.op == "product":
                    write = _Write("product", node, target)
                elif node.op in REDUCTIONS:
                    write = _Write(node.op, node.args[0], target, self._start(node, target))
            self.written[node, target] = [write]
            self.writes.append(write)
        return self.written[node, target]

    def _start(self, reduction: Node, target: Place) -> list[_Write]:
        """A reduction along any axis but the last goes through memory, and so needs a start."""
        if 0 not in target.over(reduction.args[0].shape).strides[:-1]:
            return []
        neutral = graph.literal(0 if reduction.op == "sum" else -float("inf"))
        return list(self._write(graph.broadcast(neutral, reduction.shape), target))

    def _read(self, node: Node) -> _Read:
        if node in self.given:
            return self.given[node], []
        if node.op in VIEWS:
            return self._view(node)
        if node not in self.homes:
            self._settle(node, self.temporaries.new(node.shape))
        return self.homes[node], self._write(node, self.homes[node])

    def _view(self, node: Node) -> _Read:
        place, needs = self._read(node.args[0])
        if node.op == "slice":
            return place.sliced(*node.label), needs
        if node.op == "transpose":
            return place.transposed(node.label), needs
        if not place.reshaped(node.shape):
            place, needs = self._copy(node.args[0])
        return place.reshaped(node.shape) or place, needs

    def _copy(self, node: Node) -> _Read:
        place = self.temporaries.new(node.shape)
        return place, self._write(node, place)

    def _find_reads(self, write: _Write) -> None:
        if write.op == "product":
            reads = {arg: self._read(arg) for arg in write.node.args}
            for arg, (place, _) in reads.items():
                if not (place.is_dense and place.region in WORKSPACE):
                    reads[arg] = self._copy(arg)
        else:

            def is_in_memory(node: Node) -> bool:
                is_broadcast = node.size < write.node.size and node.op != "literal"
                return node in self.given or not node.is_elementwise or is_broadcast

            nodes = filter(is_in_memory, graph.in_order([write.node], is_in_memory))
            reads = {node: self._read(node) for node in nodes}
        write.reads = {node: place for node, (place, _) in reads.items()}
        write.needs += [need for _, needs in reads.values() for need in needs]

    def _fused(self, group: list[_Write]) -> Loop | Product:
        first = group[0]
        if first.op == "product":
            vector, addend = (first.reads[arg] for arg in first.node.args)
            return Product(first.target, addend, vector, first.node.label)
        loop = Loop(squeezed(first.node.shape), [])
        for write in group:
            target, value = write.target.over(write.node.shape), self._expression(write, loop)
            loop.stores.append(Store(target, value, None if write.op == "store" else write.op))
        return loop

    def _expression(self, write: _Write, loop: Loop) -> Node:
        def operand(node: Node, shape: Shape) -> Node:
            if node in write.reads:
                return graph.leaf("load", write.reads[node].over(shape))
            if node.op == "literal":
                return node
            owner, value = self.computed[node]
            return value if owner is loop or not value.args else self._handed_on(owner, value)

        def is_known(node: Node) -> bool:
            return node in write.reads or node in self.computed or node.op == "literal"

        for node in graph.in_order([write.node], is_known):
            if not is_known(node):
                args = [operand(arg, node.shape) for arg in node.args]
                value = args[0] if node.op == "broadcast" else graph.apply(node.op, *args)
                self.computed[node] = loop, value
        return operand(write.node, write.node.shape)

    def _handed_on(self, earlier: Loop, value: Node) -> Node:
        """What an earlier loop has worked out is stored there, rather than worked out again."""
        stored = (s.target for s in earlier.stores if s.value is value and not s.reduction)
        if (place := next(stored, None)) is None:
            place = self.temporaries.new(earlier.shape).over(earlier.shape)
            earlier.stores.append(Store(place, value))
        return graph.leaf("load", place)


def _in_groups(writes: list[_Write]) -> list[list[_Write]]:
    """Take the write that most others wait for, with all that are ready and can share its loop."""
    height = dict.fromkeys(writes, 0)
    stack = list(writes)
    while stack:
        write = stack.pop()
        for need in write.needs:
            if height[need] <= height[write]:
                height[need] = height[write] + 1
                stack.append(need)
    groups: list[list[_Write]] = []
    while height:
        ready = [write for write in height if not any(need in height for need in write.needs)]
        first = max(ready, key=height.__getitem__)
        shape = squeezed(first.node.shape)
        alike = [w for w in ready if w.op != "product" and squeezed(w.node.shape) == shape]
        groups.append([first] if first.op == "product" else alike)
        for write in groups[-1]:
            del height[write]
    return groups
