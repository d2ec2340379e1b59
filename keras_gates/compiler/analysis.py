"""What a step's graph tells: its gates, its direct paths, and whether it is affine."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_gates.compiler import graph
from keras_gates.compiler.gradient import gradients
from keras_gates.compiler.graph import Node, in_order
from keras_gates.compiler.step import Step


class Activation(NamedTuple):
    argument: Node
    value: Node
    squashes: bool  # into 0 to 1


class Nonlinearity(NamedTuple):
    value: Node
    slope: Node
    is_gate: bool  # between 0 and 1, and scaling something else


def slope(value: Node, argument: Node) -> Node:
    """Of an elementwise function, leaving out the paths through products."""
    ones = graph.broadcast(graph.literal(1), value.shape)
    found = gradients([value], [ones], stop=lambda node: node.op == "product" or node is argument)
    return found.get(argument) or graph.zeros(argument.shape)


def first_nonlinearities(
    step: Step, activations: Sequence[Activation], kernel: int, units: int
) -> dict[int, Nonlinearity]:
    """By block of `units` columns of the weight `kernel`, the first activation that it meets."""
    roots = [*step.new_states, *step.outputs]
    users, values = graph.users(roots), {activation.value for activation in activations}
    firsts: dict[Node, set[int]] = {}  # the kernel's columns that a node's first entry comes from
    for node in users:
        if node.op == "product":
            firsts[node] = {node.label.start} if node.label.weight == kernel else set()
        elif node.op == "slice" and len(node.shape) == 1:
            firsts[node] = {first + node.label[1] for first in firsts[node.args[0]]}
        else:
            args = [arg for arg in node.args if arg.size == node.size and not arg.is_shared]
            is_scaling = node.op in ("multiply", "divide", "reshape") and len(args) == 1
            passes_on = node not in values and (is_scaling or node.op in ("add", "subtract"))
            firsts[node] = set().union(*(firsts[arg] for arg in args if passes_on))

    def scales(node: Node) -> bool:
        """Whether it multiplies something, be it reshaped first, or as in 1 - gate."""
        return any(
            reader.op == "multiply"
            or (reader.op in graph.VIEWS and scales(reader))
            or (reader.op == "subtract" and reader.args[0].is_shared and scales(reader))
            for reader in filter(None, users[node])
        )

    found: dict[int, Nonlinearity] = {}
    for argument, value, squashes in (a for a in activations if a.value in users):
        flat = [graph.reshape(node, (value.size,)) for node in (value, slope(value, argument))]
        for first in sorted(f for f in firsts[argument] if f % units == 0):
            for start in range(0, value.size - units + 1, units):
                own, own_slope = (graph.slice_(node, 0, start, start + units) for node in flat)
                entry = Nonlinearity(own, own_slope, squashes and scales(value))
                found.setdefault((first + start) // units, entry)
    return dict(sorted(found.items()))


def direct_paths(step: Step, part: int) -> dict[int, Node | None]:
    """By old state, how much of it reaches the new state `part` without passing a product.

    That is None where entries are summed or moved on the way, so that no one factor describes it.
    """
    new, paths = step.new_states[part], dict[int, Node | None]()
    nodes = in_order([new], lambda node: node.op == "product")
    for index, old in enumerate(step.states):
        reached, is_mixed = {old}, False
        for node in (n for n in nodes if n.op != "product"):
            if not reached.isdisjoint(node.args):
                reached.add(node)
                is_mixed |= not node.is_elementwise or node.size != old.size
        if new in reached and is_mixed:
            paths[index] = None
        elif new in reached and (factor := slope(new, old)) is not graph.zeros(old.shape):
            paths[index] = factor
    return paths


def has_linear_memory(step: Step, activations: Sequence[Activation]) -> bool:
    """Whether a state feeds itself directly, or as an LMU's: through its own matrix alone."""
    values = {activation.value for activation in activations}

    def stop(node: Node) -> bool:
        return node in values or (
            node.op == "product" and node.label.weight == step.recurrent_kernel
        )

    return any(part in direct_paths(step, part) for part in range(len(step.states))) or any(
        node.op == "product" and not stop(node) and old in in_order([node], stop)
        for old, new in zip(step.states, step.new_states, strict=True)
        for node in in_order([new], stop)
    )


def is_affine(step: Step) -> bool:
    """Whether each entry of each new state is affine in the same entry of the old states."""
    shape = step.new_states[0].shape

    def is_linear(node: Node) -> bool:
        reads = ["state" in arg.sources for arg in node.args]
        if node.op == "multiply":
            return not all(reads)
        if node.op in ("divide", "where"):
            return not reads[1 if node.op == "divide" else 0]
        return node.op in ("leaf", "add", "subtract", "negative")

    nodes = [node for node in in_order(step.new_states) if "state" in node.sources]
    return all(map(is_linear, nodes)) and {n.shape for n in (*nodes, *step.new_states)} == {shape}


def without_states(step: Step) -> tuple[Node, ...]:
    """The new states, were the old ones all 0."""
    zeros = {state: graph.zeros(state.shape) for state in step.states}
    return graph.rewrite(step.new_states, zeros.get)
