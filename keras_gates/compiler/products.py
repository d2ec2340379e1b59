"""Rewrites that leave few and large matrix products, with sums folded into them.

An LSTM is written with two products and four sums of their slices. Taken apart by gate, each sum
becomes a product's addend; put together again, one product adds onto the other. A GRU's candidate
scales its recurrent part before the sum, so that part stays a product of its own.
"""

import collections
import itertools
from collections.abc import Callable, Sequence

from keras_gates.compiler import graph
from keras_gates.compiler.graph import Node, rewrite


def simplified(roots: Sequence[Node]) -> tuple[Node, ...]:
    """For a step."""
    return _merged(_folded(_split(_folded(roots, _is_stored)), _is_stored))


def simplified_gradient(roots: Sequence[Node]) -> tuple[Node, ...]:
    """For a step's gradient. The step's own products, which it reads, stay as they are."""
    return _folded(roots, lambda product, _: product.label.transposed)


def _folded(roots: Sequence[Node], takes: Callable[[Node, Node], bool]) -> tuple[Node, ...]:
    """product + b becomes a product with b in its addend, if nothing else reads the product."""
    users = graph.users(roots)
    is_read_once: dict[Node, bool] = {}

    def add(a: Node, b: Node) -> Node:
        if a is graph.zeros(b.shape):
            return b
        # The product that reads a state comes later in the step, so the other adds into it.
        for first, other in sorted([(a, b), (b, a)], key=lambda p: "state" not in p[0].sources):
            is_free = first.op == "product" and is_read_once.get(first)
            if is_free and other.shape == first.shape and takes(first, other):
                return graph.product(first.args[0], first.label, add(first.args[1], other))
        return a + b

    def rule(old: Node, node: Node) -> Node:
        node = add(*node.args) if node.op == "add" and node.args[0].shape else node
        is_read_once[node] = len(users[old]) == 1 and node not in is_read_once
        return node

    return rewrite(roots, rule)


def _is_stored(product: Node, addend: Node) -> bool:
    """Whether the addend is in memory by the time that the product is taken anyway."""
    keeps_its_stage = "state" in product.sources or "state" not in addend.sources
    return keeps_its_stage and (addend.is_shared or addend.op == "product")


def _split(roots: Sequence[Node]) -> tuple[Node, ...]:
    """A product that is read only in slices that don't overlap becomes one for each."""
    users = graph.users(roots)

    def is_read_in_parts(node: Node) -> bool:
        if not all(user and user.op == "slice" for user in users[node]):
            return False
        spans = sorted(user.label[1:] for user in users[node] if user)
        return all(a[1] <= b[0] for a, b in itertools.pairwise(spans))

    def narrowed(node: Node, start: int, stop: int) -> Node:
        if node not in owned:
            return graph.slice_(node, 0, start, stop)
        (vector, addend), first = node.args, node.label.start
        band = node.label._replace(start=first + start, stop=first + stop)
        return graph.product(vector, band, narrowed(addend, start, stop))

    def rule(old: Node, node: Node) -> Node:
        if node.op == "product":
            is_addend = [user and user.op == "product" and user.args[1] for user in users[old]]
            if is_read_in_parts(old) or is_addend == [old]:
                owned.add(node)
        return narrowed(node.args[0], *node.label[1:]) if _is_flat_slice(node) else node

    owned: set[Node] = set()  # products that no one needs whole
    return rewrite(roots, rule)


def _is_flat_slice(node: Node) -> bool:
    return node.op == "slice" and len(node.shape) == 1


def _merged(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Products of one vector with neighbouring bands become one, while their addends can be."""
    while run := _first_run(roots):
        band = run[0].label._replace(stop=run[-1].label.stop)
        addend = graph.concatenate([part.args[1] for part in run], 0)
        whole = graph.product(run[0].args[0], band, addend)
        parts = {
            part: graph.slice_(
                whole, 0, part.label.start - band.start, part.label.stop - band.start
            )
            for part in run
        }
        roots = rewrite(roots, parts.get)
    return tuple(roots)


def _first_run(roots: Sequence[Node]) -> list[Node]:
    siblings = collections.defaultdict(list)
    for node in graph.in_order(roots):
        if node.op == "product":
            siblings[node.args[0], node.label.weight].append(node)
    for group in siblings.values():
        run: list[Node] = []
        for node in sorted(group, key=lambda part: part.label.start):
            if run and not _continues(run[-1], node):
                if len(run) > 1:
                    break
                run = []
            run.append(node)
        if len(run) > 1:
            return run
    return []


def _continues(first: Node, second: Node) -> bool:
    addends = graph.concatenate([first.args[1], second.args[1]], 0)
    needs_no_copy = addends.is_shared or addends.op != "concatenate"
    return first.label.stop == second.label.start and needs_no_copy
