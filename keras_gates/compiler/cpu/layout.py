"""Where values lie. Memory is cut into *regions*: matrices with a row for each example or step."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from keras_gates.compiler import graph
from keras_gates.compiler.graph import Node, Shape

# The regions that end in a spare vector, so that a vector may be read from any of their elements.
WORKSPACE = ("shared", "chunk", "step", "old", "new")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Place:
    """An array within each row of `region`. Offsets and strides count elements.

    `is_padded`: the rest of its last vector belongs to it, so whole vectors may be written.
    """

    region: str
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    is_padded: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def dense(cls, region: str, offset: int, shape: Shape, is_padded: bool = False) -> "Place":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(region, offset, shape, strides, is_padded)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.over(self.shape) == self.dense(self.region, self.offset, squeezed(self.shape))

    def sliced(self, axis: int, start: int, stop: int) -> "Place":
        shape = graph.with_length(self.shape, axis, stop - start)
        return Place(self.region, self.offset + start * self.strides[axis], shape, self.strides)

    def transposed(self, axes: Sequence[int]) -> "Place":
        shape, strides = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
        return Place(self.region, self.offset, shape, strides)

    def reshaped(self, shape: Shape) -> "Place | None":
        """None if that takes a copy."""
        if self.is_dense:
            return self.dense(self.region, self.offset, shape, self.is_padded)
        if squeezed(shape) != squeezed(self.shape):
            return None
        strides = iter(self.over(self.shape).strides)
        return Place(
            self.region, self.offset, shape, tuple(next(strides) if n > 1 else 0 for n in shape)
        )

    def over(self, shape: Shape) -> "Place":
        """Broadcast to `shape`, without the axes that have a length of 1 there."""
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        own = [0] * (len(shape) - len(own)) + own
        strides = tuple(stride for n, stride in zip(shape, own, strict=True) if n > 1)
        is_padded = self.is_padded and squeezed(shape) == (self.size,)
        return Place(self.region, self.offset, squeezed(shape), strides or (1,), is_padded)


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length > 1) or (1,)


class Region:
    """Hands out the places in a row, each on a whole vector."""

    def __init__(self, name: str, lanes: int) -> None:
        self.name, self.lanes, self.width = name, lanes, 0

    def new(self, shape: Shape) -> Place:
        place = Place.dense(self.name, self.width, shape, is_padded=True)
        self.width += round_up(place.size, self.lanes)
        return place

    @property
    def stride(self) -> int:
        """A spare vector may be read past the end. An odd count spreads rows over the cache."""
        return (self.width + self.lanes) | self.lanes

    def hold(self, nodes: Iterable[Node]) -> dict[Node, Place]:
        """A dense place for each node. One that is a stretch of another lies within it."""
        places: dict[Node, Place] = {}
        for node in sorted(dict.fromkeys(nodes), key=lambda node: -node.size):
            within = (_stretch(node, whole, place) for whole, place in places.items())
            places[node] = next(filter(None, within), None) or self.new(node.shape)
        return places


def _stretch(node: Node, whole: Node, place: Place) -> Place | None:
    if whole.op != "concatenate" or len(whole.shape) != 1:
        return None
    run = node.args if node.op == "concatenate" else (node,)
    for index, (_, start, _) in enumerate(graph.pieces(whole)):
        if whole.args[index : index + len(run)] == run:
            return place.sliced(0, start, start + node.size)
    return None
