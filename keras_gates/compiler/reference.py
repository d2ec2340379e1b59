"""An interpreter of graphs, in NumPy or in any library that names its functions alike.

Each value has a batch axis in front of its node's shape. A shared value's has a length of 1.
"""

import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_gates.compiler.graph import REDUCTIONS, Band, Node, in_order, leaf
from keras_gates.compiler.step import Step

Values = Any  # of the library in use

_COMPARISONS = ("less", "less_equal", "equal")


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


NUMPY = types.SimpleNamespace(
    **vars(np),
    cast=np.asarray,
    stop_gradient=lambda x: x,
    sigmoid=_sigmoid,
    sigmoid_slope=lambda x: _sigmoid(x) * _sigmoid(-x),
    tanh_slope=lambda x: 4 * _sigmoid(2 * x) * _sigmoid(-2 * x),
    softplus=lambda x: np.logaddexp(0, x),
    erf=np.vectorize(math.erf),
    erfc=np.vectorize(math.erfc),
)


class Interpreter:
    """Evaluates the nodes of `step` with these weights, dropout masks and constants.

    Args:
        library: NumPy with a few additions, or `keras.ops`.
        on_product: is handed each product's (band, vector, value), and returns the value to use.
    """

    def __init__(
        self,
        step: Step,
        weights: Sequence[Values],
        dropout: Sequence[Values],
        constants: Values,
        library: Any = NUMPY,
        on_product: Callable[[Band, Values, Values], Values] = lambda band, vector, value: value,
    ) -> None:
        self.dtype, self.weights, self.xp, self.on_product = (
            step.dtype,
            weights,
            library,
            on_product,
        )
        self.constants = constants
        self.dropout = {leaf("dropout", n, (w,)): dropout[n] for n, w in enumerate(step.dropout)}

    def __call__(self, roots: Sequence[Node], given: Mapping[Node, Values]) -> list[Values]:
        """The value of each root for every example, from those of the leaves or of any nodes."""
        values = self.dropout | dict(given)
        batch = self.xp.shape(next(iter(given.values())))[0]

        def for_each_example(node: Node) -> Values:
            if not node.is_shared:
                return values[node]
            return self.xp.broadcast_to(values[node], (batch, *node.shape))

        for node in in_order(roots, values.__contains__):
            if node in values:
                continue
            if node.op == "product" or (node.op == "concatenate" and not node.is_shared):
                args = list(map(for_each_example, node.args))
            else:
                args = [values[arg] for arg in node.args]
            values[node] = self._evaluate(node, args)
        return list(map(for_each_example, roots))

    def _evaluate(self, node: Node, args: list[Values]) -> Values:
        xp, op, label = self.xp, node.op, node.label
        if op == "leaf":
            source, index = label
            return {"weight": self.weights, "constant": self.constants}[source][index][None]
        if op == "literal":
            return xp.full((1,), label, self.dtype)
        if op == "product":
            matrix = self.weights[label.weight]
            if label.columns < matrix.shape[1]:
                matrix = matrix[:, label.start : label.stop]
            value = xp.matmul(args[0], xp.transpose(matrix) if label.transposed else matrix)
            return self.on_product(label, args[0], value) + args[1]
        if op == "slice":
            return args[0][(slice(None),) * (label[0] + 1) + (slice(*label[1:]),)]
        if op == "reshape":
            return xp.reshape(args[0], (-1, *node.shape))
        if op == "transpose":
            return xp.transpose(args[0], (0, *(axis + 1 for axis in label)))
        if op == "concatenate":
            return xp.concatenate(args, axis=label + 1)
        if op in REDUCTIONS:
            return getattr(xp, op)(args[0], tuple(axis + 1 for axis in label), keepdims=True)
        return self._elementwise(node, args)

    def _elementwise(self, node: Node, args: list[Values]) -> Values:
        xp = self.xp
        for n, arg in enumerate(node.args):
            if missing := len(node.shape) - len(arg.shape):
                args[n] = xp.reshape(args[n], (-1, *[1] * missing, *arg.shape))
        if node.op == "broadcast":
            return args[0] * xp.ones(node.shape, self.dtype)
        if node.op == "where":
            args[0] = xp.not_equal(args[0], 0)
        value = getattr(xp, node.op)(*args)
        return xp.cast(value, self.dtype) if node.op in _COMPARISONS else value
