"""Which engine runs, and the reason that is given."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, each_cell, flags, normal, outputs_and_gradients, twins

import keras_gates as kg
from keras_gates.framework import private

X = normal(2, 4, 3)


@tf.custom_gradient
def clipped_tanh(x):
    return tf.tanh(x), lambda g: tf.clip_by_value(g, -0.01, 0.01)


@pytest.mark.parametrize(
    ("cell", "options", "reason"),
    [
        ("LSTM", {"activation": lambda x: keras.ops.cumsum(x, -1) / 5}, "Cumsum"),
        ("SimpleRNN", {"activation": clipped_tanh}, "custom gradient"),
        ("LSTM", {"dtype": "mixed_float16"}, "float16"),
        ("GRU", {"dtype": "mixed_bfloat16"}, "bfloat16"),
    ],
)
def test_what_cannot_be_fused_falls_back_or_raises_with_the_reason(cell, options, reason):
    ours, stock = twins(cell, X.shape, engine="auto", **options)
    tolerance = 0.03 if "dtype" in options else 2e-5
    assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X), tolerance)
    assert ours.last_engine.name == "portable"
    assert reason in ours.last_engine.reason
    with pytest.raises(ValueError, match=reason):
        getattr(kg, cell)(5, engine="fused", **options)(X)


def test_only_graphs_that_stay_in_the_process_are_fused():
    layer = kg.LSTM(3)
    assert layer.last_engine is None
    tf.function(lambda: layer(X))()
    assert layer.last_engine.name == "portable"
    tf.function(lambda: layer(X, training=True))()
    assert layer.last_engine.name == "fused"


@each_cell
def test_a_graph_that_predicts_step_by_step_calls_no_kernel(cell):
    ours, stock = twins(cell, X.shape, engine="auto", stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(2, 1, 3)), ours])
    steps = [model.predict_on_batch(X[:, t : t + 1]) for t in range(4)]
    assert_close(steps[-1], stock(X))
    assert "one time step" in ours.last_engine.reason


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="'auto', 'fused', 'portable'"):
        kg.LSTM(3, engine="fast")


def test_a_subclass_with_a_call_of_its_own_is_not_mistaken_for_its_parent():
    class Doubling(kg.LSTMCell):
        def call(self, inputs, states, training=False):
            return super().call(2 * inputs, states, training)

    layer, plain = kg.RNN(Doubling(3)), kg.LSTM(3)
    plain.build(X.shape)
    layer.build(X.shape)
    plain.set_weights(layer.get_weights())
    assert_close(layer(X), plain(2 * X))
    assert layer.last_engine.name == "portable"


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("patterns", "on_cudnn"),
    [
        (["1111", "1100"], True),
        (["1111", "0011"], False),
        (["1011", "1111"], False),
        (["1111", "0000"], False),
    ],
)
def test_masks_that_cudnn_refuses_go_to_the_scan(cell, patterns, on_cudnn, monkeypatch):
    """No GPU is needed to see which calls are handed to the stock loop, where cuDNN would run."""
    ours, _ = twins(cell, X.shape, engine="portable", return_state=True)
    expected, calls, stock = ours(X, mask=flags(*patterns)), [], getattr(keras.layers, cell)
    loop = stock.inner_loop
    monkeypatch.setattr(private, "has_cudnn", lambda layer: True)
    monkeypatch.setattr(stock, "inner_loop", lambda *args: calls.append(1) or loop(*args))
    assert_close(ours(X, mask=flags(*patterns)), expected)
    assert bool(calls) == on_cudnn


def test_insisting_on_cudnn_fails_as_in_stock_keras():
    if tf.config.list_logical_devices("GPU"):
        pytest.skip("cuDNN is there")
    with pytest.raises(ValueError, match="use_cudnn=True"):
        kg.LSTM(3, use_cudnn=True)(np.ones((1, 2, 3)))
