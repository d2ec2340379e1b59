"""Each further architecture, against its paper's equations written again in NumPy."""

import keras
import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from scipy.special import expit as sigmoid
from support import assert_close, normal, outputs_and_gradients, randomise, score

import keras_gates as kg

UNITS = 5


def gates(w, x, h, count):
    return np.split(x @ w["kernel"] + h @ w["recurrent_kernel"] + w["bias"], count, axis=-1)


def elman(activation):
    return lambda w, x, h: (activation(gates(w, x, h, 1)[0]),) * 2


def lstm(w, x, h, c):
    i, f, g, o = gates(w, x, h, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return (sigmoid(o) * np.tanh(c),) * 2 + (c,)


def leaky(w, x, h):
    rate = sigmoid(w["rate_logit"])
    return ((1 - rate) * h + rate * np.tanh(gates(w, x, h, 1)[0]),) * 2


def jordan(w, x, y):
    return (np.tanh(np.tanh(gates(w, x, y, 1)[0]) @ w["output_kernel"]),) * 2


def skip(w, x, h1, h2, h3):
    h = np.tanh(gates(w, x, h1, 1)[0] + h3 @ w["skip_kernel"])
    return h, h, h1, h2


def deep_transition(w, x, h):
    return (np.tanh(np.tanh(gates(w, x, h, 1)[0]) @ w["kernel_1"] + w["bias_1"]),) * 2


def janet(w, x, c):
    s, g = gates(w, x, c, 2)
    return (sigmoid(s) * c + (1 - sigmoid(s - 1)) * np.tanh(g),) * 2


def indrnn(w, x, h):
    return (np.maximum(0, x @ w["kernel"] + w["u"] * h + w["bias"]),) * 2


def mingru(w, x, h):
    z, candidate = np.split(x @ w["kernel"] + w["bias"], 2, axis=-1)
    return ((1 - sigmoid(z)) * h + sigmoid(z) * candidate,) * 2


def lru(w, x, h):
    b = w["kernel"][:, :UNITS] + 1j * w["kernel"][:, UNITS:]
    c = w["readout_kernel"][:UNITS] - 1j * w["readout_kernel"][UNITS:]
    h = np.exp(-np.exp(w["nu"]) + 1j * np.exp(w["theta"])) * h + np.exp(w["log_gamma"]) * (x @ b)
    return (h @ c).real + x @ w["skip_kernel"], h


def slstm(w, x, h, c, n):
    """Without the stabiliser, which cancels."""
    i, f, z, o = gates(w, x, h, 4)
    c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
    return (sigmoid(o) * c / n,) * 2 + (c, n)


def lmu(w, x, h, m):
    order = range(UNITS)
    a = np.array(
        [[(2 * i + 1) * (-1 if i < j else (-1) ** (i - j + 1)) for j in order] for i in order]
    )
    b = np.array([[(2 * i + 1) * (-1) ** i] for i in order])
    a, b, *_ = scipy.signal.cont2discrete((a / 7, b / 7, np.eye(UNITS), np.zeros((UNITS, 1))), 1)
    u = x @ w["input_encoder"] + np.hstack([h, m]) @ w["state_encoder"]
    m = m @ a.T + u @ b.T
    return (np.tanh(gates(w, x, h, 1)[0] + m @ w["memory_kernel"]),) * 2 + (m,)


# name -> (step, parts of its state, options)
TRUTH = {
    "SigmoidRNN": (elman(sigmoid), 1, {}),
    "IRNN": (elman(lambda z: np.maximum(z, 0)), 1, {}),
    "ChronoLSTM": (lstm, 2, {}),
    "LeakyRNN": (leaky, 1, {}),
    "JordanRNN": (jordan, 1, {}),
    "SkipRNN": (skip, 3, {"delay": 3}),
    "DeepTransitionRNN": (deep_transition, 1, {}),
    "JANET": (janet, 1, {}),
    "IndRNN": (indrnn, 1, {}),
    "MinGRU": (mingru, 1, {}),
    "LRU": (lru, 1, {}),
    "SLSTM": (slstm, 3, {}),
    "LMU": (lmu, 2, {"order": UNITS, "max_lag": 7}),
}
each_architecture = pytest.mark.parametrize("name", TRUTH)
X = normal(3, 8, 4, dtype="float64")
MASK = np.array([[1] * 8, [0, 0, 1, 1, 0, 1, 0, 0], [0] * 8], bool)


def built(name, /, **options):
    layer = getattr(kg, name)(UNITS, dtype="float64", **TRUTH[name][2], **options)
    layer.build(X.shape)
    return randomise(layer)


def in_numpy(name, weights, x, mask):
    step, parts = TRUTH[name][:2]
    states, outputs = [np.zeros((len(x), UNITS))] * parts, [np.zeros((len(x), UNITS))]
    for t in range(x.shape[1]):
        new = step(weights, x[:, t], *states)
        output, *states = (
            np.where(mask[:, t, None], a, b)
            for a, b in zip(new, [outputs[-1], *states], strict=True)
        )
        outputs.append(output)
    return np.stack(outputs[1:], axis=1)


def test_no_architecture_is_left_out():
    public = {name for name in kg.__all__ if f"{name}Cell" in kg.__all__}
    assert public - set(TRUTH) == {"SimpleRNN", "LSTM", "GRU"}


@each_architecture
@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_outputs_and_gradients_against_numpy(name, engine):
    layer = built(name, return_sequences=True, engine=engine)
    spoiled = np.where(MASK[..., None], X, np.nan)
    y, *gradients = outputs_and_gradients(layer, spoiled, mask=MASK)
    assert layer.last_engine.name == ("fused" if engine == "auto" else engine)
    arrays = {"x": X} | {weight.name: weight.numpy() for weight in layer.trainable_weights}
    assert_close(y, in_numpy(name, arrays, X, MASK), 1e-12)

    def total(changed, step):
        moved = arrays | {changed: arrays[changed] + step}
        return float(score(tf.constant(in_numpy(name, moved, moved["x"], MASK))))

    for changed, gradient in zip(arrays, gradients, strict=True):
        step = 1e-6 * normal(*gradient.shape, seed=4, dtype="float64")
        slope = (total(changed, step) - total(changed, -step)) / 2
        assert np.sum(gradient * step) == pytest.approx(slope, rel=1e-5, abs=1e-13)


@each_architecture
def test_backwards_and_last_output_only(name):
    layer = built(name, go_backwards=True)
    weights = {weight.name: weight.numpy() for weight in layer.weights}
    assert_close(
        layer(X, mask=MASK), in_numpy(name, weights, X[:, ::-1], MASK[:, ::-1])[:, -1], 1e-12
    )


@each_architecture
def test_stateful_and_in_a_stock_rnn(name):
    layer = built(name, stateful=True, return_sequences=True)
    pieces = np.concatenate([layer(X[:, :3]), layer(X[:, 3:])], axis=1)
    assert_close(
        pieces, keras.layers.RNN(layer.cell, return_sequences=True, dtype="float64")(X), 1e-12
    )


@each_architecture
def test_dropout_acts_only_in_training_and_alike_in_both_engines(name):
    options = {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 0}
    layers = [built(name, engine=engine, **options) for engine in ("auto", "portable")]
    dropped = [outputs_and_gradients(layer, X, training=True) for layer in layers]
    assert_close(*dropped, 1e-12)
    assert_close(layers[0](X), built(name)(X), 0)
    assert np.abs(dropped[0][0] - layers[0](X)).max() > 1e-4


@each_architecture
def test_hooks_and_measures_see_inside(name):
    model = keras.Sequential([keras.Input((8, 4), dtype="float64"), built(name, name="layer")])
    model.compile("sgd", "mse")
    model.fit(X, np.ones((3, UNITS)), callbacks=[flow := kg.GradientFlow()], verbose=0)
    assert list(flow.norms["layer"]) == list(model.layers[0].cell.states)
    assert all((norms[:, :-1] > 0).any() for norms in flow.norms["layer"].values())
    has_kernel = model.layers[0].cell.recurrent_kernel is not None
    assert np.isclose(flow.shares["layer"].sum(), 1) == has_kernel
    assert np.isfinite(kg.diagnose(model, X).layers["layer"].lyapunov)


def test_indrnn_keeps_its_weights_within_the_bound():
    model = keras.Sequential(
        [keras.Input((8, 4)), kg.IndRNN(UNITS, max_lag=8, bias_initializer="ones")]
    )
    model.compile(keras.optimizers.Adam(1.0), lambda _, y: -y)
    model.fit(X, np.ones((3, UNITS)), epochs=3, verbose=0)
    assert model.layers[0].cell.unit_variables["u"].numpy().max() == pytest.approx(2 ** (1 / 8))


def test_chrono_biases():
    layer = kg.ChronoLSTM(400, max_lag=200)
    layer.build((1, 1, 1))
    i, f, g, o = np.split(layer.cell.bias.numpy(), 4)
    assert 1 <= np.exp(f).min() < 10 and 190 < np.exp(f).max() <= 199
    assert (i == -f).all() and not g.any() and not o.any()


def test_chrono_is_an_ordinary_initialiser_that_refuses_to_be_overwritten():
    gru = keras.layers.GRU(4, bias_initializer=kg.Chrono(50, signs=(1, 0, 0)))
    gru = keras.layers.GRU.from_config(gru.get_config())
    gru.build((1, 1, 1))
    assert np.flatnonzero(gru.cell.bias).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="unit_forget_bias=False"):
        keras.layers.LSTM(4, bias_initializer=kg.Chrono(50)).build((1, 1, 1))


@pytest.mark.parametrize("initializer", [kg.Identity, kg.Orthogonal])
def test_each_gates_block_has_the_gain(initializer):
    kernel = keras.initializers.deserialize(keras.initializers.serialize(initializer(0.7)))((6, 18))
    for block in np.hsplit(kernel.numpy(), 3):
        assert_close(block @ block.T, 0.49 * np.eye(6))
