"""A step and its gradient, cut by how often each part has to run.

Shared values are worked out once a call. Products that read no state are *hoisted* out of the
step, and done for a chunk of steps at once; so are the gradients of the weights and the input.
The backward pass keeps only the products' results and the old states, its *residuals*, and works
everything else out again.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from keras_gates.compiler import graph, products
from keras_gates.compiler.gradient import gradients
from keras_gates.compiler.graph import Band, Node, in_order, leaf
from keras_gates.compiler.step import Step


class Outer(NamedTuple):
    """Each step adds the outer product of `vector` and `gradient` to the gradient of `band`."""

    band: Band
    vector: Node
    gradient: Node


@dataclasses.dataclass(frozen=True)
class Stages:
    """The roots of each stage, all in one graph.

    Attributes:
        carry: the new states, and after them any output that isn't one.
        shown: the places in `carry` of the outputs.
        hoisted: the products that read no state.
        residuals: what each step records for the backward pass.
        restored: old state -> how it follows from the previous step's residuals, as Elman's does.
        d_carry: the gradient of each old state, from the leaves ("seed", n) for the new ones.
        d_input: the gradient of the step's input.
        outers: the gradients of the products' weights.
        d_shared: the shared values' gradients. The leaves ("total", n) are their sums.
        d_weights: weight -> its gradient by way of those.
    """

    carry: tuple[Node, ...]
    shown: tuple[int, ...]
    hoisted: list[Node]
    residuals: list[Node]
    restored: dict[Node, Node]
    d_carry: tuple[Node, ...]
    d_input: Node
    outers: list[Outer]
    d_shared: tuple[Node, ...]
    d_weights: dict[int, Node]

    @property
    def seeds(self) -> list[Node]:
        return _seeds(self.carry)


def stages_of(step: Step) -> Stages:
    extra = [node for node in dict.fromkeys(step.outputs) if node not in step.new_states]
    carry = products.simplified([*step.new_states, *extra])
    nodes = in_order(carry)
    found = gradients(carry, _seeds(carry), stop=lambda node: node.is_shared)
    multiplied = [node for node in nodes if node.op == "product" and node in found]
    shared = [n for n in nodes if n.is_shared and "weight" in n.sources and n in found]

    olds = [leaf("state", n, new.shape) for n, new in enumerate(carry)]
    groups = [olds, [step.input], multiplied, shared]
    wanted = [found.get(node) or graph.zeros(node.shape) for group in groups for node in group]
    folded = iter(products.simplified_gradient(wanted))
    d_carry, (d_input,), d_products, d_shared = (tuple(next(folded) for _ in g) for g in groups)
    outers = [Outer(p.label, p.args[0], g) for p, g in zip(multiplied, d_products, strict=True)]

    totals = [leaf("total", n, node.shape) for n, node in enumerate(shared)]
    d_weights = {
        node.label[1]: gradient
        for node, gradient in gradients(shared, totals).items()
        if node.op == "leaf" and node.label[0] == "weight"
    }
    backward = [*d_carry, d_input, *d_products, *d_shared, *(outer.vector for outer in outers)]
    residuals, restored = _residuals(backward, dict(zip(olds, carry, strict=True)))
    return Stages(
        carry=carry,
        shown=tuple([*step.new_states, *extra].index(node) for node in step.outputs),
        hoisted=[node for node in nodes if node.op == "product" and "state" not in node.sources],
        residuals=residuals,
        restored=restored,
        d_carry=d_carry,
        d_input=d_input,
        outers=outers,
        d_shared=d_shared,
        d_weights=d_weights,
    )


def _seeds(carry: Sequence[Node]) -> list[Node]:
    return [leaf("seed", n, node.shape) for n, node in enumerate(carry)]


def _residuals(backward: list[Node], new: dict[Node, Node]) -> tuple[list[Node], dict[Node, Node]]:
    def is_residual(node: Node) -> bool:
        whole = node.args[0] if node.op == "slice" else node
        return node in new or (whole.op == "product" and not whole.label.transposed)

    restored = {
        old: new[old]
        for old in frontier(backward, is_residual)
        if old in new and not any(node in new for node in frontier([new[old]], is_residual))
    }
    read = frontier([*backward, *restored.values()], is_residual)
    is_in_another = lambda node: node.op == "slice" and node.args[0] in read  # noqa: E731
    return [node for node in read if node not in restored and not is_in_another(node)], restored


def frontier(
    roots: Iterable[Node], wanted: Callable[[Node], bool], known: Collection[Node] = ()
) -> list[Node]:
    """The first wanted nodes on the way down from `roots`, short of any that is `known`."""
    met = in_order(roots, lambda node: node in known or wanted(node))
    return [node for node in met if node not in known and wanted(node)]
