"""What runs where a layer is placed on an accelerator. A CPU stands in for it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from support import assert_close, normal, outputs_and_gradients, randomise, twins

import keras_gates as kg
from keras_gates.framework import backends, private

X = normal(3, 7, 2)


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "accelerator_of", lambda layer: "GPU")


def beside_a_stock_loop(name, **options):
    """Our layer, and its cell in `keras.layers.RNN`, with the same weights."""
    ours = getattr(kg, name)(4, **options)
    ours.build(X.shape)
    stock = keras.layers.RNN(randomise(ours).cell, **options)
    stock.supports_masking = True
    return ours, stock


@pytest.mark.parametrize("name", ["MinGRU", "LRU"])
@settings(max_examples=20)
@given(length=st.integers(1, 13), seed=st.integers(0, 99), switches=st.tuples(*[st.booleans()] * 4))
def test_the_parallel_scan_is_the_loop(name, length, seed, switches):
    masked, *switches = switches
    keys = ("return_sequences", "go_backwards", "zero_output_for_mask")
    ours, stock = beside_a_stock_loop(
        name, return_state=True, **dict(zip(keys, switches, strict=True))
    )
    x, mask = (
        normal(3, length, 2, seed=seed),
        normal(3, length, seed=seed) > -0.5 if masked else None,
    )
    states = [normal(3, 4, seed=n) for n in range(len(ours.state_size))]
    assert_close(*(outputs_and_gradients(layer, x, states, mask=mask) for layer in (ours, stock)))
    assert "placed on a GPU; it runs as a parallel scan" in ours.last_engine.reason


def test_the_parallel_scan_keeps_a_long_memory():
    """h = (1 − z)·h + z·x for a constant x, from h = 0."""
    layer = kg.MinGRU(1)
    layer.build((1, 5000, 1))
    layer.set_weights([np.array([[0, 1]]), np.array([-8, 0])])
    expected = 1000 * (1 - (1 - 1 / (1 + np.exp(8))) ** 5000)
    assert layer(np.full((1, 5000, 1), 1000.0)).numpy()[0, 0] == pytest.approx(expected, rel=2e-4)
    assert "parallel" in layer.last_engine.reason


def test_any_affine_step_gets_the_parallel_scan():
    class Gated(kg.Cell):
        gates, states, recurrent = ("f", "v"), ("total", "count"), False

        def step(self, x, state, w):
            f, v = ops.split(w.project(x), 2, axis=-1)
            total, count = (
                ops.sigmoid(f) * part + new for part, new in zip(state, (v, 1.0), strict=True)
            )
            return total / count - state.total, (total, count)

    options = {"return_sequences": True, "go_backwards": True}
    ours = kg.RNN(Gated(4), **options)
    stock = keras.layers.RNN(ours.cell, **options)
    stock.supports_masking, mask = True, normal(3, 7) > -0.5
    assert_close(*(outputs_and_gradients(layer, X, mask=mask) for layer in (ours, stock)))
    assert "parallel scan" in ours.last_engine.reason


def test_an_update_that_is_overridden_or_watched_keeps_the_loop():
    class Squashed(kg.MinGRUCell):
        def update(self, x, r, state, w):
            return ops.tanh(super().update(x, r, state, w))

    layer, watched = kg.RNN(Squashed(4)), kg.MinGRU(4)
    assert_close(layer(X), keras.layers.RNN(layer.cell)(X))
    with kg.GradientTape(watched):
        watched(X)
    assert "parallel" not in layer.last_engine.reason + watched.last_engine.reason


@pytest.mark.parametrize("name", ["SimpleRNN", "SLSTM", "SkipRNN", "LMU"])
def test_other_cells_are_compiled_by_xla(name):
    ours, stock = beside_a_stock_loop(name, return_sequences=True, return_state=True)
    mask = normal(3, 7) > -0.5

    def step(layer):
        with kg.GradientTape(layer) as tape:
            loss = tf.reduce_sum(layer(X, mask=mask)[0] ** 2)
        gradients = tape.gradient(loss, layer.trainable_weights)
        return loss, gradients, tf.boolean_mask(tape.norms[layer.name]["h"], mask)

    graph = tf.function(lambda: step(ours), autograph=False).get_concrete_function()
    assert "it runs compiled by XLA" in ours.last_engine.reason
    compiled = [
        f for f in graph.graph.as_graph_def().library.function if f.attr["_XlaMustCompile"].b
    ]
    assert len(compiled) == 2
    assert_close(graph(), step(stock))


@pytest.mark.parametrize("kind", [kg.JANET, kg.JordanRNN])
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_fit_with_dropout_and_truncation_is_the_same_with_xla_around_the_loop(kind, dtype):
    trained = []
    for engine in ("portable", "auto"):
        keras.utils.set_random_seed(0)
        layer = kind(4, dropout=0.3, recurrent_dropout=0.3, engine=engine, dtype=dtype)
        model = kg.truncate_bptt(keras.Sequential([keras.Input((7, 2)), layer]), 3)
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
        model.fit(X, normal(3, 4), epochs=3, shuffle=False, verbose=0)
        trained.append(model.get_weights())
        assert ("XLA" in layer.last_engine.reason) == (engine == "auto")
    assert_close(*trained, 2e-5 if dtype == "float32" else 5e-3)


def test_second_order_gradients_pass_through_xla():
    def curvature(layer):
        x = tf.constant(X)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x)
            size = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(size, layer.trainable_weights)

    ours, stock = beside_a_stock_loop("SimpleRNN")
    assert_close(tf.function(lambda: curvature(ours), autograph=False)(), curvature(stock))
    assert "XLA" in ours.last_engine.reason


def test_xla_is_kept_from_random_updates_unknown_lengths_and_exports(tmp_path):
    class Noisy(kg.Cell):
        def update(self, x, r, state, w):
            return x.h + r.h * tf.random.uniform(tf.shape(r.h))

    noisy, plain = kg.RNN(Noisy(4)), kg.SimpleRNN(4)
    tf.function(lambda: noisy(X, training=True)).get_concrete_function()
    tf.function(lambda x: plain(x, training=True)).get_concrete_function(
        tf.TensorSpec((3, None, 2))
    )
    reasons = noisy.last_engine.reason + plain.last_engine.reason
    (
        model := keras.Sequential(
            [keras.Input((7, 2)), affine := kg.MinGRU(2, return_sequences=True), plain]
        )
    )(X)
    model.export(tmp_path, verbose=False)
    assert "it runs" not in reasons + plain.last_engine.reason + affine.last_engine.reason


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_hooks_leave_the_steps_between_to_cudnn(cell, monkeypatch):
    stock, calls = getattr(keras.layers, cell), []
    loop = stock.inner_loop
    monkeypatch.setattr(private, "has_cudnn", lambda layer: True)
    monkeypatch.setattr(stock, "inner_loop", lambda *args: calls.append(1) or loop(*args))
    model = keras.Sequential([keras.Input((7, 2)), twins(cell, X.shape, engine="auto")[0]])
    model.compile("sgd", "mse", run_eagerly=True)
    flow = kg.GradientFlow(every=3)
    model.fit(X, normal(3, 5), epochs=7, callbacks=[flow], verbose=0)
    assert (flow.steps.tolist(), len(calls)) == ([0, 3, 6], 4)


def test_the_device_is_that_of_the_weights(monkeypatch):
    monkeypatch.undo()
    layer = kg.GRU(2, dtype="mixed_float16")
    layer.build(X.shape)
    assert backends.accelerator_of(layer) is None
    placed = tf.DeviceSpec(job="worker", task=1, device_type="GPU", device_index=1).to_string()
    monkeypatch.setattr(type(private.storage(layer.cell.kernel)), "device", placed)
    assert backends.accelerator_of(layer) == "GPU"
