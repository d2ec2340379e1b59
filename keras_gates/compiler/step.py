"""What the compiler is given."""

import dataclasses

from keras_gates.compiler.graph import Node, Shape, leaf


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a recurrence. Equal steps share their kernels.

    Attributes:
        features: the width of the input.
        new_states: each has the shape of the leaf ("state", n) that it replaces.
        outputs: flattened and side by side, these make the output.
        weights: the shape of each weight, whether it is read as a leaf or in a product.
        dropout: the width of each dropout mask. An example keeps its masks for all its steps.
        constants: how many numbers come with each call, so that a new value compiles nothing.
        recurrent_kernel: the weight whose gradient the hooks follow step by step, if any.
    """

    dtype: str
    features: int
    new_states: tuple[Node, ...]
    outputs: tuple[Node, ...]
    weights: tuple[Shape, ...]
    dropout: tuple[int, ...] = ()
    constants: int = 0
    recurrent_kernel: int | None = None

    @property
    def input(self) -> Node:
        return leaf("input", 0, (self.features,))

    @property
    def states(self) -> list[Node]:
        return [leaf("state", n, new.shape) for n, new in enumerate(self.new_states)]

    @property
    def output_size(self) -> int:
        return sum(output.size for output in self.outputs)
