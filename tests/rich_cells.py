"""Cells that write their whole step, each beside the same in NumPy for one example."""

import keras
import numpy as np
from keras import ops
from scipy.special import expit

import keras_gates as kg

HEADS = 2


class LayerNormLSTM(kg.Cell):
    gates, states = ("i", "f", "g", "o"), ("h", "c")

    def build(self, shape):
        super().build(shape)
        self.norms = [keras.layers.LayerNormalization() for _ in range(3)]
        for norm, count in zip(self.norms, (4, 4, 1), strict=True):
            norm.build((None, count * self.units))

    def step(self, x, state, w):
        of_x, of_h, of_c = self.norms
        i, f, g, o = ops.split(of_x(w.project(x)) + of_h(w.recur(state.h)), 4, axis=-1)
        c = ops.sigmoid(f) * state.c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(of_c(c))
        return h, (h, c)

    def in_numpy(self, xs):
        kernel, recurrent, bias, *rest = self.get_weights()

        def norm(v, n):
            return (v - v.mean()) / np.sqrt(v.var() + 1e-3) * rest[2 * n] + rest[2 * n + 1]

        h = c = np.zeros(self.units)
        for x in xs:
            i, f, g, o = np.split(norm(x @ kernel + bias, 0) + norm(h @ recurrent, 1), 4)
            c = expit(f) * c + expit(i) * np.tanh(g)
            yield (h := expit(o) * np.tanh(norm(c, 2)))


class DeltaNet(kg.Cell):
    gates, states, recurrent = ("q", "k", "v"), ("s",), False

    def __init__(self, units, heads=HEADS, **kwargs):
        super().__init__(units, **kwargs)
        self.heads, self.state_shapes = heads, {"s": (heads, units // heads, units // heads)}

    def build(self, shape):
        super().build(shape)
        self.rates = self.add_weight((shape[-1], self.heads))

    def step(self, x, state, w):
        parts = ops.reshape(w.project(x), (-1, 3, self.heads, self.units // self.heads))
        q, k, v = parts[:, 0], ops.normalize(parts[:, 1]), parts[:, 2]
        change = (
            2
            * ops.sigmoid(x @ self.rates)[..., None]
            * (v - ops.einsum("bhk,bhkv->bhv", k, state.s))
        )
        s = state.s + ops.einsum("bhk,bhv->bhkv", k, change)
        return ops.einsum("bhk,bhkv->bhv", q, s), s

    def in_numpy(self, xs):
        kernel, bias, rates = self.get_weights()
        width = self.units // self.heads
        states = np.zeros((self.heads, width, width))
        for x in xs:
            heads = (x @ kernel + bias).reshape(3, self.heads, width).swapaxes(0, 1)
            for n, ((_, k, v), beta) in enumerate(zip(heads, 2 * expit(x @ rates), strict=True)):
                k = k / np.linalg.norm(k)
                kept = states[n] @ (np.eye(width) - beta * np.outer(k, k))
                states[n] = kept + beta * np.outer(v, k)
            yield np.concatenate([s @ q for s, q in zip(states, heads[:, 0], strict=True)])


class SelectiveScan(kg.Cell):
    """Mamba's: a few numbers for each unit, which decay at rates that the input sets."""

    gates, recurrent, order = ("rate", "u"), False, 3

    def __init__(self, units, **kwargs):
        super().__init__(units, **kwargs)
        self.state_shapes = {"h": (self.order, units)}

    def build(self, shape):
        super().build(shape)
        self.log_decay = self.add_weight((self.order, self.units))
        self.selection = self.add_weight((shape[-1], 2 * self.order))

    def step(self, x, state, w):
        rate, u = ops.split(w.project(x)[:, None], 2, axis=-1)
        b, c = ops.split((x @ self.selection)[..., None], 2, axis=1)
        rate = ops.softplus(rate)
        h = ops.exp(-rate * ops.exp(self.log_decay)) * state.h + rate * u * b
        return ops.sum(c * h, axis=1), h

    def in_numpy(self, xs):
        (kernel, bias, log_decay, selection), h = self.get_weights(), 0
        for x in xs:
            (rate, u), (b, c) = np.split(x @ kernel + bias, 2), np.split(x @ selection, 2)
            rate = np.logaddexp(0, rate)
            h = np.exp(-rate * np.exp(log_decay)) * h + np.outer(b, rate * u)
            yield c @ h


class RungeKutta(kg.Cell):
    """The midpoint rule, which takes the recurrent product twice."""

    def step(self, x, state, w):
        drive = w.project(x)
        middle = state.h + 0.25 * (ops.tanh(drive + w.recur(state.h)) - state.h)
        h = state.h + 0.5 * (ops.tanh(drive + w.recur(middle)) - middle)
        return h, h

    def in_numpy(self, xs):
        (kernel, recurrent, bias), h = self.get_weights(), np.zeros(self.units)
        for x in xs:
            middle = h + 0.25 * (np.tanh(x @ kernel + bias + h @ recurrent) - h)
            yield (h := h + 0.5 * (np.tanh(x @ kernel + bias + middle @ recurrent) - middle))


ALL = (LayerNormLSTM, DeltaNet, SelectiveScan, RungeKutta)
