"""The reasons for a reach, on layers whose answers are known."""

import math

import keras
import numpy as np
import pytest
from scipy.special import expit, logit
from support import assert_close, normal, randomise

import keras_gates as kg
from keras_gates.plots.style import Figure

X = normal(6, 40, 2)


def inside(layer, x=X):
    model = keras.Sequential([keras.Input((None, x.shape[-1])), keras.layers.Masking(), layer])
    return kg.diagnose(model, x)


def constant_lstm(forget):
    """Its gates are its biases, and nothing passes through its recurrent kernel."""
    layer = kg.LSTM(len(forget), name="lstm")
    layer.build(X.shape)
    kernel, recurrent, bias = map(np.zeros_like, layer.get_weights())
    kernel[:, 2 * len(forget) : 3 * len(forget)] = 0.01
    bias[len(forget) : 2 * len(forget)] = logit(forget)
    layer.set_weights([kernel, recurrent, bias])
    return layer


def test_time_scales_and_saturation_of_known_gates():
    forget = np.array([0.05, 0.5, 0.8, 0.99])
    layer = inside(constant_lstm(forget)).layers["lstm"]
    np.testing.assert_allclose(layer.time_scales, -1 / np.log(forget), rtol=1e-4)
    assert layer.saturated == {"i": 0, "f": 0.5, "o": 0}
    assert layer.lyapunov == pytest.approx(math.log(0.99), abs=1e-3)
    assert layer.memory == "c" and layer.slope == pytest.approx(1, abs=1e-3)


def test_the_gradient_of_c_is_the_product_of_the_forget_gates():
    diagnosis = inside(constant_lstm(np.full(3, 0.7)))
    product = diagnosis.layers["lstm"].log10_forget_product
    measured = diagnosis.reach.states["lstm"]["c"].log10_norm
    assert_close(product, np.arange(40) * math.log10(0.7))
    assert_close(measured[1:] - measured[1], product[1:] - product[1])
    assert measured[0] == -math.inf


@pytest.mark.parametrize("backwards", [False, True])
def test_gates_and_states_by_time_step_against_numpy(backwards):
    x = X.copy()
    x[0, 30:] = x[1, 3:5] = 0
    layer = kg.GRU(3, go_backwards=backwards, name="gru")
    layer.build(x.shape)
    kernel, recurrent, bias = randomise(layer).get_weights()
    found = inside(layer, x).layers["gru"]
    for row in (0, 1):
        h, real = np.zeros(3), x[row].any(axis=1)
        for t in np.flatnonzero(real)[:: -1 if backwards else 1]:
            a, b = np.split(x[row, t] @ kernel + bias[0], 3), np.split(h @ recurrent + bias[1], 3)
            z, r = expit(a[0] + b[0]), expit(a[1] + b[1])
            h = z * h + (1 - z) * np.tanh(a[2] + r * b[2])
            assert_close(
                [found.gates["z"][row, t], found.gates["r"][row, t], found.states["h"][row, t]],
                [z, r, h],
            )
        assert np.isnan(found.gates["z"][row, ~real]).all()


@pytest.mark.parametrize("gain", [0.5, 1.5])
def test_a_linear_layers_exponent_is_its_log_spectral_radius(gain):
    layer = kg.SimpleRNN(8, activation=None, recurrent_initializer=kg.Orthogonal(gain), name="rnn")
    found = inside(layer).layers["rnn"]
    assert found.spectral_radius["h"] == pytest.approx(gain, rel=1e-5)
    assert found.lyapunov == pytest.approx(math.log(gain), rel=1e-4)
    assert found.time_scales is None and found.slope is None and not found.gates


def test_the_slope_of_a_sigmoid_network():
    diagnosis = inside(kg.SigmoidRNN(8, name="rnn"))
    found = diagnosis.layers["rnn"]
    assert found.slope == pytest.approx(
        np.mean(found.states["h"] * (1 - found.states["h"])), rel=1e-4
    )
    assert not found.gates and found.is_ungated


def test_hard_sigmoids_are_gates_too():
    found = inside(kg.GRU(3, recurrent_activation="hard_sigmoid", name="gru")).layers["gru"]
    assert (
        list(found.gates) == ["z", "r"]
        and 0 <= found.gates["z"].min() < found.gates["z"].max() <= 1
    )


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("library", [keras.layers, kg], ids=["stock", "ours"])
def test_the_gates_of_a_gru_that_resets_first(library):
    layer = library.GRU(3, reset_after=False, name="gru")
    layer.build(X.shape)
    kernel, recurrent, bias = randomise(layer).get_weights()
    found = inside(layer).layers["gru"]
    z = expit(X[:, 1:] @ kernel + found.states["h"][:, :-1] @ recurrent + bias)[..., :3]
    assert_close(found.gates["z"][:, 1:], z)
    assert_close(found.time_scales, -1 / np.log(found.gates["z"].mean(axis=(0, 1))), 1e-4)


def test_a_very_long_sequence_is_replayed_only_in_part():
    found = inside(constant_lstm(np.full(2, 0.7)), normal(1, 20_000, 2)).layers["lstm"]
    assert np.isnan(found.gates["f"][0, :, 0]).tolist() == [False] * 8192 + [True] * 11_808
    np.testing.assert_allclose(found.time_scales, -1 / math.log(0.7), rtol=1e-4)


def test_state_parts_of_different_rank():
    class Matrix(keras.Layer):
        state_size, output_size = (2, (2, 2)), 2

        def get_initial_state(self, batch_size=None):
            return [keras.ops.zeros((batch_size, 2)), keras.ops.zeros((batch_size, 2, 2))]

        def call(self, x, states):
            memory = 0.5 * states[1] + x[:, :, None] * x[:, None]
            return keras.ops.sum(memory, 1), [keras.ops.sum(memory, 1), memory]

    class Loop(keras.layers.RNN):
        def compute_output_shape(self, shape, *_):
            return shape[0], 2

    model = keras.Sequential([Loop(Matrix(), name="rnn")])
    model(X)
    found = kg.diagnose(model, X).layers["rnn"]
    assert_close(found.states["s1"][:, 0], (X[:, 0, :, None] * X[:, 0, None]).reshape(6, 4))
    assert found.lyapunov == pytest.approx(math.log(0.5), abs=1e-4)


def test_figures_show_the_measurements_and_keep_text_as_text():
    diagnosis = inside(constant_lstm(np.full(3, 0.7)))
    reach, name = diagnosis.reach, r"_$\broken{$"
    curves = kg.plot_reach({name: reach, "seeds": [reach, reach]}, title=name)
    assert len(curves.axes[0].lines) == 3
    assert_close(curves.axes[0].lines[0].get_ydata(), reach.log10_norm)
    assert len(curves.axes[0].get_legend().get_texts()) == 2

    shaded = kg.plot_influence(reach, "$a$\n" * 10)
    shades = shaded.axes[0].images[0].get_array()[0, :40]
    assert shades[-1] == 0 and (np.diff(shades) >= 0).all()

    model = keras.Sequential([keras.Input((40, 2)), constant_lstm(np.full(3, 0.7))])
    model.compile("sgd", "mse")
    model.fit(X, np.ones((6, 3)), batch_size=2, callbacks=[flow := kg.GradientFlow()], verbose=0)
    heat = kg.plot_flow(flow)
    assert heat.axes[0].images[0].get_array().shape == (40, 3)
    for figure in (curves, shaded, heat, kg.plot_gates(diagnosis)):
        assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("with_context", [True, False])
def test_targets_need_a_loss(with_context):
    model = keras.Sequential([keras.Input((4, 1)), kg.SimpleRNN(1)])
    with pytest.raises(ValueError, match="needs a loss"):
        kg.diagnose(model, normal(8, 4, 1), normal(8, 1), with_context=with_context)
