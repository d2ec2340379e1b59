"""Outputs, states and gradients equal stock Keras', over cells, shapes, masks and options."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    STANDARD,
    assert_close,
    each_cell,
    each_engine,
    normal,
    outputs_and_gradients,
    randomise,
    twins,
)

import keras_gates as kg
from keras_gates.compiler.cpu import planner
from keras_gates.compiler.cpu.runtime import threads

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")  # of stock layers


@st.composite
def masks(draw, batch, length):
    rng, kind = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(0, 3))
    right = np.arange(length) < rng.integers(0, length + 1, (batch, 1))
    return [None, right, right[:, ::-1].copy(), rng.random((batch, length)) < 0.6][kind]


@pytest.fixture
def three_threads(monkeypatch, poisoned_memory):
    """Small inputs are split too, and unevenly."""
    monkeypatch.setattr(threads, "allowance", lambda limit: 3)
    monkeypatch.setattr(planner, "_THREAD_COST", 1)


@each_cell
@each_engine
@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_mask_and_options(cell, engine, three_threads, data):
    batch, length = data.draw(st.integers(1, 20)), data.draw(st.integers(1, 9))
    features, units = data.draw(st.integers(1, 20)), data.draw(st.integers(1, 70))
    switches = (
        "return_sequences",
        "return_state",
        "go_backwards",
        "zero_output_for_mask",
        "use_bias",
    )
    options = {name: data.draw(st.booleans(), label=name) for name in switches}
    options |= {
        name: data.draw(st.sampled_from([0, 0.3]), label=name)
        for name in ("dropout", "recurrent_dropout")
    }
    if cell == "GRU":
        options["reset_after"] = data.draw(st.booleans(), label="reset_after")
    x, mask = normal(batch, length, features), data.draw(masks(batch, length))
    ours, stock = twins(cell, x.shape, units, engine, seed=7, **options)
    state = [normal(batch, units, seed=n) for n in range(len(ours.state_size))]
    call = {"mask": mask, "training": data.draw(st.booleans())}
    call["initial_state"] = data.draw(st.sampled_from([None, state]))

    assert_close(outputs_and_gradients(ours, x, **call), outputs_and_gradients(stock, x, **call))
    assert ours.last_engine.name == engine


@each_cell
@pytest.mark.parametrize("shape", [(1, 300, 3, 16), (150, 5, 33, 130), (2, 70, 64, 256)])
def test_sizes_past_one_chunk_and_one_panel(cell, shape):
    x = normal(*shape[:3])
    ours, stock = twins(cell, x.shape, shape[3], return_sequences=True)
    assert_close(outputs_and_gradients(ours, x), outputs_and_gradients(stock, x))


ACTIVATIONS = [
    "celu",
    "elu",
    "exponential",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "linear",
    "log_softmax",
    "softmax",
    "log_sigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_shrink",
    "softplus",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "tanh_shrink",
]


@pytest.mark.parametrize(
    "activation", [*ACTIVATIONS, tf.nn.tanh, lambda x: tf.maximum(tf.nn.elu(x), -0.3)]
)
def test_activations_stay_fused(activation):
    x = 2 * normal(6, 2, 3) * (0.1 if activation == "exponential" else 1)
    ours, stock = twins("SimpleRNN", x.shape, 19, activation=activation)
    assert_close(outputs_and_gradients(ours, x), outputs_and_gradients(stock, x))


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_other_gate_activations(cell):
    x = 3 * normal(4, 6, 3)
    ours, stock = twins(cell, x.shape, activation="softsign", recurrent_activation="hard_sigmoid")
    assert_close(outputs_and_gradients(ours, x), outputs_and_gradients(stock, x))


@each_engine
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("return_sequences", [False, True])
def test_stacked_cells(engine, go_backwards, return_sequences):
    x, mask = normal(4, 6, 3), normal(4, 6) > -0.5
    options = {
        "go_backwards": go_backwards,
        "return_sequences": return_sequences,
        "return_state": True,
    }
    ours = kg.RNN(
        [getattr(kg, f"{c}Cell")(4 + n) for n, c in enumerate(STANDARD)], engine=engine, **options
    )
    stock = keras.layers.RNN(
        [getattr(keras.layers, f"{c}Cell")(4 + n) for n, c in enumerate(STANDARD)], **options
    )
    results = []
    for layer in (ours, stock):
        layer.build(x.shape)
        results.append(outputs_and_gradients(randomise(layer), x, mask=mask))
    assert_close(*results)
    assert ours.last_engine.name == engine


@each_cell
@each_engine
@pytest.mark.parametrize("merge_mode", ["concat", "sum", None])
def test_bidirectional(cell, engine, merge_mode):
    x, mask, results = normal(4, 6, 3), normal(4, 6) > -0.5, []
    options = {"return_sequences": merge_mode != "sum", "return_state": True}
    ours = kg.Bidirectional(getattr(keras.layers, cell)(5, **options), merge_mode, engine=engine)
    stock = keras.layers.Bidirectional(getattr(keras.layers, cell)(5, **options), merge_mode)
    state = [normal(4, 5, seed=n) for n in range(4 if cell == "LSTM" else 2)]
    for layer in (ours, stock):
        layer.build(x.shape)
        results.append(outputs_and_gradients(randomise(layer), x, state, mask=mask))
    assert_close(*results)
    assert ours.last_engine.name == engine


@each_cell
def test_our_layer_stays_fused_inside_the_stock_bidirectional(cell):
    layer = keras.layers.Bidirectional(getattr(kg, cell)(3))
    layer(normal(2, 4, 3))
    assert {layer.forward_layer.last_engine.name, layer.backward_layer.last_engine.name} == {
        "fused"
    }


@each_cell
@each_engine
def test_stateful_layers_carry_their_state(cell, engine):
    x = normal(3, 8, 2)
    ours, stock = twins(cell, x.shape, engine=engine, stateful=True, return_sequences=True)
    pieces = [ours(x[:, :3]), ours(x[:, 3:4]), ours(x[:, 4:])]
    assert_close(np.concatenate(pieces, axis=1), stock(x))


@each_cell
def test_a_cell_takes_one_step_as_the_stock_one_does(cell):
    x, results = normal(3, 2), []
    for library in (kg, keras.layers):
        one = getattr(library, f"{cell}Cell")(4, dropout=0.3, recurrent_dropout=0.3, seed=0)
        one.build(x.shape)
        state = [normal(3, 4, seed=n) for n in range(1 + (cell == "LSTM"))]
        results.append(randomise(one)(x, state, training=True))
    assert_close(*results)


@each_cell
def test_fit_evaluate_and_predict_match_stock(cell):
    x, y, results = normal(24, 7, 3), normal(24, 1), []
    for library in (kg, keras.layers):
        layer = getattr(library, cell)(6)
        model = randomise(keras.Sequential([keras.Input((None, 3)), layer, keras.layers.Dense(1)]))
        model.compile("sgd", "mse")
        engines = []
        for run in (
            lambda model=model: model.fit(x, y, batch_size=10, shuffle=False, verbose=0).history[
                "loss"
            ],
            lambda model=model: model.evaluate(x, y, verbose=0),
            lambda model=model: model.predict(x, verbose=0),
        ):
            layer.last_engine = None
            results.append(run())
            engines.append(layer.last_engine and layer.last_engine.name)
        assert engines == ["fused" if library is kg else None] * 3
    assert_close(results[:3], results[3:])
