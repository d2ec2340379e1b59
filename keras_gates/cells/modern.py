"""Recent cells whose step is an elementwise `update`."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gates.cells.base import Cell, fixed
from keras_gates.cells.equations import stepwise
from keras_gates.cells.initializers import Bounded, Chrono, checked_lag, time_scales, uniform
from keras_gates.errors import InputError
from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


@register
class JANETCell(Cell):
    """h = σ(s)·h + (1 − σ(s − 1))·tanh(g): an LSTM's forget gate alone (van der Westhuizen 2018).

    The kernels' columns are in the order f (for s), g. The bias is chrono, up to `max_lag` steps.
    """

    gates = ("f", "g")

    def __init__(self, units: int, max_lag: float = 100, **kwargs: Any) -> None:
        super().__init__(units, **{"bias_initializer": Chrono(max_lag, signs=(1, 0))} | kwargs)
        self.max_lag = max_lag

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        s = x.f + r.f
        return ops.sigmoid(s) * state.h + ops.sigmoid(1 - s) * ops.tanh(x.g + r.g)


@register
class IndRNNCell(Cell):
    """h = relu(U·x + u⊙h + b), with |u| ≤ 2^(1/max_lag) (Li 2018).

    The recurrent weights u start with time scales from 1 to `max_lag` steps.
    """

    recurrent = False

    def __init__(self, units: int, max_lag: float = 100, **kwargs: Any) -> None:
        small = keras.initializers.RandomNormal(stddev=0.01)  # slow units sum many inputs
        super().__init__(units, **{"kernel_initializer": small} | kwargs)
        self.max_lag = checked_lag(max_lag)

    @property
    def unit_weights(self) -> dict[str, Any]:
        start = np.exp(-1 / time_scales(self.units, self.max_lag))
        return {"u": {"initializer": fixed(start), "constraint": Bounded(2 ** (1 / self.max_lag))}}

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        return ops.relu(x.h + w.u * state.h)


@register
class MinGRUCell(Cell):
    """h = (1 − z)·h + z·(U_h·x), with z = σ(U_z·x) (Feng 2024). Columns are in the order z, h."""

    gates = ("z", "h")
    recurrent = False

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Tensor:
        z = ops.sigmoid(x.z)
        return (1 - z) * state.h + z * x.h


@register
class LRUCell(Cell):
    """h = λ·h + γ·B·x and y = Re(C·h) + D·x, for complex h and diagonal λ (Orvieto 2023).

    λ = exp(−exp(ν) + i·exp(θ)), and γ starts at √(1 − |λ|²). `kernel` is B's real and imaginary
    parts side by side; `readout_kernel` is Re C above −Im C; `skip_kernel` is D.

    Args:
        min_radius, max_radius: the ring in which λ starts, uniformly.
        max_phase: the largest angle at which it starts.
        activation: applied to y, since a stack of linear layers is linear.
    """

    gates = states = outputs = ("re", "im")
    recurrent = False

    def __init__(
        self,
        units: int,
        min_radius: float = 0.0,
        max_radius: float = 0.999,
        max_phase: float = 2 * math.pi,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **{"use_bias": False} | kwargs)
        if not (0 <= min_radius <= max_radius < 1 and max_radius > 0 and max_phase > 0):
            raise InputError(
                "An LRU needs 0 <= min_radius <= max_radius < 1, and max_radius and max_phase "
                f"above 0. Received: {min_radius=}, {max_radius=}, {max_phase=}."
            )
        self.min_radius, self.max_radius, self.max_phase = min_radius, max_radius, max_phase
        self.activation = keras.activations.get(activation)
        self.output_size = self.units

    @property
    def unit_weights(self) -> dict[str, Any]:
        squares = self.max_radius**2 - uniform(self.units) * (
            self.max_radius**2 - self.min_radius**2
        )
        return {
            "nu": fixed(np.log(-0.5 * np.log(squares))),
            "theta": fixed(np.log(self.max_phase * (1 - uniform(self.units)))),
            "log_gamma": fixed(0.5 * np.log1p(-squares)),
        }

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        units = self.units
        self.readout_kernel = self.add_matrix("readout_kernel", (2 * units, units), like="kernel")
        self.skip_kernel = self.add_matrix("skip_kernel", (input_shape[-1], units), like="kernel")

    def unit_values(self) -> dict[str, Tensor]:
        w = self.unit_variables
        radius, phase = ops.exp(-ops.exp(w["nu"])), ops.exp(w["theta"])
        re, im = radius * ops.cos(phase), radius * ops.sin(phase)
        return {"re": re, "im": im, "gamma": ops.exp(w["log_gamma"])}

    def update(self, x: Any, r: Any, state: Any, w: Any) -> tuple[Tensor, Tensor]:
        re = w.re * state.re - w.im * state.im + w.gamma * x.re
        im = w.re * state.im + w.im * state.re + w.gamma * x.im
        return re, im

    @stepwise
    def readout(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        y = ops.matmul(outputs, self.readout_kernel) + ops.matmul(inputs, self.skip_kernel)
        return self.activation(y)


@register
class SLSTMCell(Cell):
    """An LSTM with an exponential input gate, normalised by n and stabilised by m (Beck 2024).

    The kernels' columns are in the order i, f, z, o.
    """

    gates = ("i", "f", "z", "o")
    states = ("h", "c", "n", "m")
    gate_bias = {"f": 1.0}

    def update(self, x: Any, r: Any, state: Any, w: Any) -> tuple[Tensor, ...]:
        log_i = x.i + r.i
        log_f = state.m + ops.log_sigmoid(x.f + r.f)
        m = ops.maximum(log_i, log_f)
        i, f = ops.exp(log_i - m), ops.exp(log_f - m)
        c = f * state.c + i * ops.tanh(x.z + r.z)
        n = f * state.n + i
        return ops.sigmoid(x.o + r.o) * ops.divide_no_nan(c, n), c, n, m
