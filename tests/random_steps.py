"""Random step graphs, and their passes over a batch in plain NumPy."""

import math

import numpy as np

from keras_gates.compiler import graph
from keras_gates.compiler.gradient import gradients
from keras_gates.compiler.graph import Band, apply, leaf
from keras_gates.compiler.reference import Interpreter
from keras_gates.compiler.step import Step

SMOOTH = [
    lambda a: apply("tanh", a),
    lambda a: apply("sigmoid", a),
    lambda a: apply("softplus", a),
    lambda a: apply("sin", a),
    lambda a: apply("erf", a),
    lambda a: apply("exp", -(a * a)),
    lambda a: apply("log1p", a * a),
    lambda a: apply("sqrt", a * a + 1),
    lambda a: -a,
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * apply("tanh", b),
    lambda a, b: a / (b * b + 1),
    lambda a, b: graph.where(a > b * 0.5 + 0.013, a, b),
]


class _Drawing:
    """Adds random ops to a pool of values, favouring the latest."""

    def __init__(self, rng):
        self.rng, self.weights = rng, []
        heads, width = self.pick([1, 2, 3]), self.pick([1, 2, 3, 4, 8, 11, 17, 32])
        self.sizes = [heads, width, heads * width]
        shapes = [(width,), (heads * width,), (heads, width), (heads, width, width), (width, heads)]
        self.states = [leaf("state", n, self.pick(shapes)) for n in range(self.pick([1, 2, 3]))]
        self.x = leaf("input", 0, (self.pick([1, 5, width]),))
        self.pool = [self.x * leaf("dropout", 0, self.x.shape), self.x, *self.states]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def value(self):
        return self.pool[-1 - min(self.rng.geometric(0.25) - 1, len(self.pool) - 1)]

    def weight(self, shape):
        if shape not in self.weights or self.rng.random() < 0.7:
            self.weights.append(shape)
        return len(self.weights) - 1 - self.weights[::-1].index(shape)

    def product(self, a, width):
        a, before = graph.reshape(a, (a.size,)), self.pick([0, 0, 2])
        weight = self.weight((a.size, before + width))
        return graph.product(a, Band(weight, a.size, before, before + width))

    def shaped(self, shape):
        """A value that broadcasts to `shape`."""
        fits = [a for a in self.pool if a.shape == shape or a.shape == shape[-1:] or a.size == 1]
        fits = [a for a in fits if len(a.shape) <= len(shape)]
        if fits and self.rng.random() < 0.7:
            return self.pick(fits[-3:])
        if self.rng.random() < 0.3:
            return self.pick(SMOOTH)(leaf("weight", self.weight(shape), shape))
        kept = shape if math.prod(shape) < 60 else graph.with_length(shape, len(shape) - 1, 1)
        return graph.reshape(self.product(self.value(), math.prod(kept)), kept)

    def grow(self):
        a, kind = self.value(), self.rng.integers(13)
        axis = int(self.rng.integers(len(a.shape)))
        if kind == 0:
            return [self.pick(SMOOTH)(a) * leaf("constant", 0)]
        if kind == 1:
            return [graph.reduce(self.pick(["sum", "max"]), a, [axis, self.pick([axis, 0])]) * 0.3]
        if kind == 2:
            start = int(self.rng.integers(a.shape[axis]))
            return [graph.slice_(a, axis, start, int(self.rng.integers(start, a.shape[axis])) + 1)]
        if kind == 3 and a.size < 200:
            return [graph.concatenate([a, graph.broadcast(self.shaped(a.shape), a.shape)], axis)]
        if kind == 4:
            return [graph.transpose(a, self.rng.permutation(len(a.shape)).tolist())]
        if kind == 5 and a.size < 60 and len(a.shape) < 3:
            return [graph.reshape(a, (*a.shape, 1)) * self.shaped((self.pick(self.sizes[:2]),))]
        if kind == 6:
            return [self.product(a, self.pick(self.sizes))]
        if kind == 7:  # gates, as an LSTM or a GRU has them
            n = self.pick(self.sizes)
            x = self.product(self.x, 3 * n) + leaf("weight", self.weight((3 * n,)), (3 * n,))
            both = x, self.product(a, 3 * n)
            parts = [[graph.slice_(p, 0, g * n, g * n + n) for p in both] for g in range(3)]
            f, g, h = (self.pick(BINARY[:4])(*pair) for pair in parts)
            return [apply("sigmoid", f) * g + apply("tanh", h)]
        if kind in (8, 9):  # a value that is needed both before and after a sum, as in a layer norm
            b = self.pick(SMOOTH)(self.pick([a, *self.states]))
            axis = self.pick(range(len(b.shape)))
            return [b - apply("tanh", graph.reduce("sum", b, [axis]) / b.shape[axis])]
        return [self.pick(BINARY)(a, self.shaped(a.shape))]


def random_step(rng, dtype):
    drawing = _Drawing(rng)
    for _ in range(rng.integers(2, 14)):
        drawing.pool += drawing.grow()
    new_states = []
    for old in drawing.states:
        other = graph.broadcast(drawing.shaped(old.shape), old.shape)
        new_states.append(drawing.pick([apply("tanh", other), old * 0.5 + other, other]))
    outputs = drawing.pick([new_states[:1], new_states[::-1], drawing.pool[-1:], drawing.pool[-4:]])
    features, weights = drawing.x.size, tuple(drawing.weights)
    recurrent = 0 if weights else None
    return Step(
        dtype, features, tuple(new_states), tuple(outputs), weights, (features,), 1, recurrent
    )


def _steps(signature, given):
    order = range(given.x.shape[1])[:: -1 if signature.reverse else 1]
    real = np.ones(given.x.shape[:2], bool) if given.mask is None else given.mask
    return [(t, real[:, t, None]) for t in order]


def _flat(values):
    return [value.reshape(len(value), -1) for value in values]


def _leaves(step, x, states):
    shaped = [value.reshape(-1, *n.shape) for n, value in zip(step.states, states, strict=True)]
    return dict(zip([step.input, *step.states], [x, *shaped], strict=True))


def forward(signature, given, visited=None):
    """The outputs and the final states. `visited` receives each step's old states."""
    step, states, outputs = signature.step, list(given.states), []
    evaluate = Interpreter(step, given.weights, given.dropout, given.constants)
    shown = np.zeros((len(given.x), step.output_size))
    for t, real in _steps(signature, given):
        if visited is not None:
            visited.append(states)
        found = evaluate([*step.new_states, *step.outputs], _leaves(step, given.x[:, t], states))
        new, parts = _flat(found[: len(states)]), _flat(found[len(states) :])
        states = [np.where(real, a, b) for a, b in zip(new, states, strict=True)]
        shown = np.where(real, np.hstack(parts), shown if signature.hold else 0)
        outputs.append(shown)
    return [np.stack(outputs, 1) if signature.sequences else shown, *states]


def backward(signature, given, d_outputs, *d_states):
    """The gradients of the input, the initial states and the weights."""
    step, visited = signature.step, []
    forward(signature, given, visited)
    results = [*step.new_states, *step.outputs]
    seeds = [leaf("seed", n, node.shape) for n, node in enumerate(results)]
    found = gradients(results, seeds)
    evaluate = Interpreter(step, given.weights, given.dropout, given.constants)
    d_x, d_weights = np.zeros_like(given.x), [np.zeros_like(w) for w in given.weights]
    d_shown = np.zeros((len(given.x), step.output_size)) if signature.sequences else d_outputs
    splits = np.cumsum([node.size for node in step.outputs])[:-1]
    for n, (t, real) in reversed(list(enumerate(_steps(signature, given)))):
        d_shown = d_shown + d_outputs[:, n] if signature.sequences else d_shown
        values = _leaves(step, given.x[:, t], visited[n])
        for seed, value in zip(seeds, [*d_states, *np.hsplit(d_shown, splits)], strict=True):
            values[seed] = (value * real).reshape(-1, *seed.shape)

        def gradient(node, values=values):
            return evaluate([found.get(node) or graph.zeros(node.shape)], values)[0]

        d_x[:, t] = gradient(step.input)
        d_old = _flat(map(gradient, step.states))
        d_states = [np.where(real, a, b) for a, b in zip(d_old, d_states, strict=True)]
        d_shown = np.where(real | (not signature.hold), 0, d_shown)
        for index, shape in enumerate(step.weights):
            d_weights[index] += gradient(leaf("weight", index, shape)).sum(axis=0)
        for node in (node for node in found if node.op == "product"):
            band, (vector,) = node.label, evaluate(node.args[:1], values)
            d_weights[band.weight][:, band.start : band.stop] += vector.T @ gradient(node)
    return [d_x, *d_states, *d_weights]
