"""A kernel is known by the step that it computes."""

import functools
import gc
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from support import assert_close, normal, outputs_and_gradients, randomise, twins

import keras_gates as kg
from keras_gates.compiler import graph
from keras_gates.compiler.cpu import cache
from keras_gates.compiler.cpu.codegen import jit
from keras_gates.compiler.cpu.runtime import routine
from keras_gates.engines.trace import steps

X = normal(2, 4, 3)


class Capped(kg.Cell):
    recurrent, _cap = False, 1000.0

    def update(self, x, r, state, w):
        return ops.minimum(state.h + x.h, self._cap)


def fused(update, units=3):
    kind = type("Own", (kg.Cell,), {"update": lambda self, x, r, s, w: update(x.h + r.h, s.h)})
    layer = kg.RNN(kind(units), engine="fused")
    layer.build(X.shape)
    return randomise(layer)


def assert_as_keras_loops_it(layer):
    both = layer, keras.layers.RNN(layer.cell)
    assert_close(*(outputs_and_gradients(one, X) for one in both))


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_ = [], jit.optimised
    monkeypatch.setattr(jit, "optimised", lambda code: seen.append(code.name) or compile_(code))
    return seen


@pytest.mark.parametrize("training", [False, True])
def test_an_eager_loop_of_single_steps_traces_nothing(training, monkeypatch):
    monkeypatch.delattr(steps, "record")
    layer, one = kg.RNN(Capped(1, kernel_initializer="ones"), stateful=True), np.ones((1, 1, 1))
    found = []
    for layer.cell._cap, is_real in ((9.0, True), (9.0, False), (9.0, True), (2.5, True)):
        layer(one, mask=np.array([[is_real]]), training=training)
        found.append(layer.states[0].numpy().item())
    assert found == [1, 1, 2, 2.5]


def test_a_constant_that_only_long_sequences_meet_is_read_anew():
    layer, ones = kg.RNN(Capped(1, kernel_initializer="ones"), engine="fused"), np.ones((1, 900, 1))
    assert layer(ones) == 900
    layer.cell._cap = 500.0
    assert layer(ones) == 500


def test_a_switch_that_changes_only_the_gradient_is_noticed():
    switches = {"stop": False}
    layer = fused(lambda a, h: 0.5 * (ops.stop_gradient(h) if switches["stop"] else h) + a)
    layer.cell.recurrent_kernel.assign(np.zeros((3, 3)))
    assert np.all(outputs_and_gradients(layer, X)[1][:, 0])
    switches["stop"] = True
    assert not np.any(outputs_and_gradients(layer, X)[1][:, :-1])


def test_a_wrapper_that_looks_like_a_stock_activation_is_traced_anew():
    gain = [1.0]

    @functools.wraps(keras.activations.tanh)
    def scaled(x):
        return gain[0] * ops.tanh(x)

    ours, stock = twins("GRU", X.shape, activation=scaled)
    for gain[0] in (1.0, 0.5):
        assert_close(ours(X), stock(X))


def test_a_changed_method_is_noticed(monkeypatch):
    layer = kg.JANET(3, engine="fused")
    before = layer(X)
    monkeypatch.setattr(kg.JANETCell, "update", lambda self, x, r, state, w: state.h + 1)
    assert np.all(layer(X) == 4)
    monkeypatch.undo()
    assert_close(layer(X), before, 0)


@settings(max_examples=15)
@given(numbers=st.lists(st.sampled_from([0.0, -0.0, 0.3, 1.0, 2.0, 3.0]), min_size=4, max_size=4))
def test_any_constants_give_what_keras_gives(numbers):
    a, b, c, d = numbers
    layer = fused(
        lambda z, h: ops.tanh(a * h + b) * ops.leaky_relu(z, c) / 4 + ops.sigmoid(z) ** (d + 1.5)
    )
    assert_as_keras_loops_it(layer)


@pytest.mark.parametrize("squash", [ops.tanh, ops.silu], ids=["tanh", "a custom gradient"])
def test_annealing_compiles_nothing_and_keeps_nothing(squash, compilations):
    def anneal(rates):
        for layer.cell.rate in rates:
            outputs_and_gradients(layer, X)
        gc.collect()
        return sum(type(thing) in kinds for thing in gc.get_objects())

    kinds = (graph.Node, jit.Kernel, tf.__internal__.FuncGraph)
    layer = fused(lambda a, h: layer.cell.rate * h + squash(a))
    before = anneal([0.9, 0.8])
    compilations.clear()
    assert anneal(np.linspace(0.7, 0.1, 8).tolist()) <= before
    assert not compilations
    assert_as_keras_loops_it(layer)


def test_graphs_keep_the_constants_that_they_were_traced_with():
    layer, ones = kg.RNN(Capped(1, kernel_initializer="ones"), engine="fused"), tf.ones((1, 9, 1))
    layer.build(ones.shape)
    graphs = []
    for layer.cell._cap in (3.0, 5.0):
        call = tf.function(lambda: layer(ones, training=True), autograph=False)
        graphs.append(call.get_concrete_function())
    assert [graph().numpy().item() for graph in graphs] == [3, 5]


def test_kernels_of_steps_that_are_gone_are_dropped(monkeypatch):
    def alive():
        gc.collect()
        return sum(type(thing) is jit.Kernel for thing in gc.get_objects())

    monkeypatch.setattr(routine, "_plans_of", functools.lru_cache(1)(routine._plans_of.__wrapped__))
    monkeypatch.setattr(cache, "forward", functools.lru_cache(1)(cache.forward.__wrapped__))
    layers = [fused(lambda a, h, f=f: f(ops.abs(a * h - a))) for f in (ops.cos, ops.sin, ops.erf)]
    first, before = layers[0](X), alive()
    for layer in layers[1:]:
        layer(X)
    assert alive() == before
    assert_close(layers[0](X), first, 0)


def test_built_in_cells_are_not_traced_again(monkeypatch):
    layers = [kg.LSTM(3, "relu"), kg.LRU(3), kg.accelerate(keras.layers.GRU(3))]
    for layer in layers:
        layer(X)
    monkeypatch.setattr(steps, "record", None)
    for layer in layers:
        layer(X)
        assert layer.last_engine.name == "fused"


def test_forward_mode_does_not_disturb_the_tracing():
    layer, x = fused(lambda a, h: 0.5 * h + ops.tanh(a)), tf.constant(X)

    def tangent(layer):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = layer(x)
        return accumulator.jvp(y)

    assert_close(tangent(layer), tangent(keras.layers.RNN(layer.cell)))


def test_python_that_differs_at_each_step_runs_at_each_step():
    count = itertools.count()
    layer = kg.SimpleRNN(1, lambda x: 0 * x + float(next(count)), return_sequences=True)
    assert np.all(np.diff(layer(X), axis=1) == 1)


def test_an_activation_that_cannot_be_traced_runs_eagerly_as_in_keras():
    ours, stock = twins("LSTM", X.shape, engine="auto", activation=lambda x: x / max(x.shape))
    assert_close(ours(X), stock(X))


def test_an_activation_with_weights_or_a_loss_runs_as_in_keras():
    for make in (
        lambda: keras.layers.PReLU(keras.initializers.Constant(0.3)),
        lambda: keras.layers.ActivityRegularization(l2=0.1),
    ):
        found = []
        for library in (kg, keras.layers):
            layer = library.SimpleRNN(3, make())
            layer(X)
            found.append([*outputs_and_gradients(randomise(layer), X), *layer.losses])
        assert_close(*found)
