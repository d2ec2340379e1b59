"""Every way of taking a gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    STANDARD,
    assert_close,
    each_cell,
    each_engine,
    normal,
    outputs_and_gradients,
    score,
    twins,
)

from keras_gates.compiler.cpu import planner, residuals
from keras_gates.compiler.cpu.runtime import routine

X = tf.constant(normal(3, 4, 2))
MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}
# The bindings know nothing of cells, so each mode takes another one.
in_each_mode = pytest.mark.parametrize(
    ("cell", "mode"), [*zip(STANDARD, MODES.values(), strict=True)], ids=MODES
)


def variables(layer):
    return [weight.value for weight in layer.trainable_weights]


def assert_same(function, cell, mode=lambda f: f, **options):
    ours, stock = twins(cell, X.shape, 2, return_sequences=True, **options)
    assert_close(mode(lambda: function(ours))(), function(stock))
    assert ours.last_engine.name == "fused"


@each_cell
@each_engine
def test_against_finite_differences(cell, engine):
    x, mask = normal(2, 5, 3, dtype="float64"), normal(2, 5) > -0.7
    layer, _ = twins(cell, x.shape, 3, engine, dtype="float64", return_sequences=True)
    _, *gradients = outputs_and_gradients(layer, x, mask=mask)
    arrays = [x, *layer.get_weights()]

    def total(steps, size):
        moved = [array + size * step for array, step in zip(arrays, steps, strict=True)]
        layer.set_weights(moved[1:])
        return float(score(layer(moved[0], mask=mask)))

    for index, gradient in enumerate(gradients):
        steps = [
            normal(*a.shape, seed=9, dtype="float64") * (n == index) for n, a in enumerate(arrays)
        ]
        slope = (total(steps, 1e-6) - total(steps, -1e-6)) / 2e-6
        assert np.sum(gradient * steps[index]) == pytest.approx(slope, rel=1e-7, abs=1e-8)
    assert layer.last_engine.name == engine


@in_each_mode
def test_a_layer_called_twice_on_a_persistent_tape(cell, mode):
    def gradients(layer):
        with tf.GradientTape(persistent=True) as tape:
            first = layer(X, training=True)
            losses = score(first), score(layer(first, training=True))
        return [tape.gradient(loss, variables(layer)) for loss in (*losses, losses[0])]

    assert_same(gradients, cell, mode)


@in_each_mode
def test_second_order(cell, mode):
    def penalty_gradients(layer):
        with tf.GradientTape() as outer:
            outer.watch(X)
            with tf.GradientTape() as inner:
                inner.watch(X)
                loss = score(layer(X, training=True) ** 2)
            penalty = tf.add_n(
                [tf.reduce_sum(g**2) for g in inner.gradient(loss, [X, *variables(layer)])]
            )
        return outer.gradient(penalty, [X, *variables(layer)])

    assert_same(penalty_gradients, cell, mode)


@in_each_mode
@pytest.mark.parametrize("kind", ["jacobian", "batch_jacobian"])
def test_jacobians(cell, mode, kind):
    def jacobian(layer):
        with tf.GradientTape() as tape:
            tape.watch(X)
            y = layer(X, training=True)
        return getattr(tape, kind)(y, X)

    assert_same(jacobian, cell, mode)


@each_cell
def test_forward_mode(cell):
    def tangent(layer):
        with tf.autodiff.ForwardAccumulator(X, tf.ones_like(X)) as accumulator:
            y = layer(X)
        return accumulator.jvp(y)

    assert_same(tangent, cell)


@in_each_mode
def test_recompute_grad(cell, mode):
    def gradients(layer):
        with tf.GradientTape() as tape:
            tape.watch(X)
            loss = score(tf.recompute_grad(lambda x: layer(x, training=True))(X))
        return tape.gradient(loss, [X, *variables(layer)])

    assert_same(gradients, cell, mode)


@each_cell
def test_a_tape_outside_the_graph_gets_every_gradient(cell):
    def gradients(layer):
        with tf.GradientTape() as tape:
            tape.watch(X)
            loss = score(tf.function(lambda x: layer(x, training=True))(X))
        return tape.gradient(loss, [X, *variables(layer)])

    assert_same(gradients, cell)


def test_inside_a_graph_loop_and_with_tf_gradients():
    def gradients(layer):
        _, y = tf.while_loop(
            lambda n, y: n < 2, lambda n, y: (n + 1, layer(y, training=True)), (0, X)
        )
        return tf.gradients(score(y), variables(layer))

    ours, stock = twins("LSTM", X.shape, 2, return_sequences=True)
    assert_close(*(tf.function(gradients)(layer) for layer in (ours, stock)))
    assert ours.last_engine.name == "fused"


def test_a_custom_train_step():
    class Penalised(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self(x, training=True) ** 2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    layers = twins("GRU", X.shape)
    for layer in layers:
        model = Penalised([keras.Input((4, 2)), layer])
        model.compile("sgd")
        model.fit(X, epochs=2, shuffle=False, verbose=0)
    assert_close(*(layer.get_weights() for layer in layers))
    assert layers[0].last_engine.name == "fused"


@each_cell
@pytest.mark.parametrize("masked", [False, True])
def test_recomputing_in_segments_changes_nothing(cell, masked, monkeypatch):
    x = normal(9, 50, 3)
    options = {"mask": normal(9, 50) > -0.3 if masked else None}
    layer, _ = twins(cell, x.shape, 20, return_sequences=True, go_backwards=masked)
    whole = outputs_and_gradients(layer, x, **options)
    monkeypatch.setattr(residuals, "RECORD_BYTES", 0)
    monkeypatch.setattr(residuals, "SEGMENT_BYTES", 0)
    monkeypatch.setattr(routine, "_plans_of", routine._plans_of.__wrapped__)
    segments, original = [], planner.Planner._checkpoints
    monkeypatch.setattr(
        planner.Planner, "_checkpoints", lambda *a: segments.append(original(*a)) or segments[-1]
    )
    assert_close(outputs_and_gradients(layer, x, **options), whole, 2e-6)
    assert min(map(len, segments)) > 3
