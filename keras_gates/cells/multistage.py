"""Cells in which one matrix product follows another, so that they write their whole `step`."""

from typing import Any

import numpy as np
import scipy.linalg
from keras import ops
from keras.initializers import Orthogonal

from keras_gates.cells.base import Cell, at_least_one, fixed
from keras_gates.cells.initializers import checked_lag
from keras_gates.errors import InputError
from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


@register
class JordanRNNCell(Cell):
    """h = tanh(U·x + W·y + b) and y = tanh(V·h): the output is fed back, not the hidden layer."""

    states = ("y",)

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        self.output_kernel = self.add_matrix("output_kernel", (self.units, self.units))

    def step(self, x: Tensor, state: Any, w: Any) -> tuple[Tensor, Any]:
        h = ops.tanh(w.project(x) + w.recur(state.y))
        y = ops.tanh(ops.matmul(h, self.output_kernel))
        return y, y


@register
class SkipRNNCell(Cell):
    """h_t = tanh(U·x + W·h_{t−1} + S·h_{t−delay} + b).

    The state part "queue" holds h_{t−1} to h_{t−delay+1} side by side, newest first.
    """

    states = ("h", "queue")

    def __init__(self, units: int, delay: int = 8, **kwargs: Any) -> None:
        # Two orthogonal paths of gain 1 would make the gradient grow.
        kwargs.setdefault("recurrent_initializer", Orthogonal(gain=0.5))
        super().__init__(units, **kwargs)
        if at_least_one("delay", delay) < 2:
            raise InputError("Argument `delay` must be at least 2: h_{t−1} is read anyway.")
        self.delay, self.state_shapes = delay, {"queue": ((delay - 1) * self.units,)}

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        self.skip_kernel = self.add_matrix("skip_kernel", (self.units, self.units))

    def step(self, x: Tensor, state: Any, w: Any) -> tuple[Tensor, Any]:
        newer, oldest = ops.split(state.queue, [(self.delay - 2) * self.units], axis=-1)
        h = ops.tanh(w.project(x) + w.recur(state.h) + ops.matmul(oldest, self.skip_kernel))
        return h, (h, ops.concatenate([state.h, newer], axis=-1))


@register
class DeepTransitionRNNCell(Cell):
    """`depth` tanh layers between h_{t−1} and h_t; the first reads the input (Pascanu 2014)."""

    def __init__(self, units: int, depth: int = 2, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.depth = at_least_one("depth", depth)

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        later, square = range(1, self.depth), (self.units, self.units)
        self.kernels = [self.add_matrix(f"kernel_{n}", square) for n in later]
        self.biases = [
            self.add_matrix(f"bias_{n}", (self.units,), like="bias") for n in later if self.use_bias
        ]

    def step(self, x: Tensor, state: Any, w: Any) -> tuple[Tensor, Any]:
        h = ops.tanh(w.project(x) + w.recur(state.h))
        for index, kernel in enumerate(self.kernels):
            h = ops.matmul(h, kernel)
            h = ops.tanh(h + self.biases[index] if self.use_bias else h)
        return h, h


@register
class LMUCell(Cell):
    """A fixed Legendre memory m of the last `max_lag` steps feeds a nonlinear h (Voelker 2019).

    u = e·[x, h, m], m = A·m + B·u and h = tanh(U·x + W·h + M·m + b).

    Args:
        order: how many Legendre polynomials the memory holds.
        max_lag: the length θ of its window.
    """

    states = ("h", "m")

    def __init__(self, units: int, order: int = 32, max_lag: float = 100, **kwargs: Any) -> None:
        kwargs.setdefault("recurrent_initializer", "glorot_normal")
        super().__init__(units, **kwargs)
        self.order, self.max_lag = at_least_one("order", order), checked_lag(max_lag)
        self.state_shapes = {"m": (self.order,)}

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        features, system = input_shape[-1], self._discretised()
        self.input_encoder = self.add_weight((features, 1), "lecun_uniform", name="input_encoder")
        # Feedback into the memory starts at zero, where the memory is known to be stable.
        self.state_encoder = self.add_weight(
            (self.units + self.order, 1), "zeros", name="state_encoder"
        )
        self.memory_kernel = self.add_matrix(
            "memory_kernel", (self.order, self.units), like="kernel"
        )
        self.system = self.add_weight(system.shape, fixed(system), trainable=False, name="system")

    def _discretised(self) -> np.ndarray:
        """The matrix that takes [m, u] to the next m, for an input held through each step."""
        i, j = np.indices((self.order, self.order + 1))
        a_and_b = (2 * i + 1) * np.where(i < j, -1.0, (-1.0) ** (i - j + 1))
        a_and_b[:, -1] = (2 * i[:, 0] + 1) * (-1.0) ** i[:, 0]
        rates = np.vstack([a_and_b / self.max_lag, np.zeros(self.order + 1)])
        return scipy.linalg.expm(rates)[:-1].T

    def step(self, x: Tensor, state: Any, w: Any) -> tuple[Tensor, Any]:
        u = ops.matmul(x, self.input_encoder)
        u = u + ops.matmul(ops.concatenate([state.h, state.m], axis=-1), self.state_encoder)
        m = ops.matmul(ops.concatenate([state.m, u], axis=-1), self.system)
        h = ops.tanh(w.project(x) + w.recur(state.h) + ops.matmul(m, self.memory_kernel))
        return h, (h, m)
