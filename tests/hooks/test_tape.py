"""Norms on a tape, against closed forms and a loop written out by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    each_cell,
    each_engine,
    flags,
    normal,
    randomise,
    score,
    sequence,
    sum_rnn,
    twins,
)

import keras_gates as kg

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")  # of stock layers

MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}


def taped(model, x, loss=score, **options):
    with kg.GradientTape(model) as tape:
        total = loss(model(tf.constant(x), **options))
    tape.gradient(total, model.trainable_weights)
    return tape


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [{"library": keras.layers}, {}, {"engine": "portable"}], ids=str
)
@pytest.mark.parametrize(
    ("summed", "expected"), [(False, [0.125, 0.25, 0.5, 1]), (True, [1.875, 1.75, 1.5, 1])]
)
def test_closed_forms(mode, options, summed, expected):
    layer = sum_rnn(0.5, return_sequences=summed, name="rnn", **options)
    layer.build((1, 4, 1))
    norms = MODES[mode](lambda: taped(layer, sequence(1, 2, 4, 8), tf.reduce_sum).norms)()
    assert norms["rnn"]["h"].numpy().tolist() == [expected]


def by_hand(cell, x):
    """One row's norms by state part, and of each step's term in the recurrent gradient."""
    states, kept, kernels, own = cell.get_initial_state(1), [], [], cell.recurrent_kernel
    with tf.GradientTape() as tape:
        for t in range(len(x)):
            kernels.append(tf.identity(own))
            tape.watch(kernels[-1])
            vars(cell)["recurrent_kernel"] = kernels[-1]
            states = list(map(tf.identity, cell(x[None, t], states)[1]))
            kept.append(states)
        total = tf.reduce_sum(states[0] ** 2)
    vars(cell)["recurrent_kernel"] = own
    parts, terms = tape.gradient(total, (kept, kernels), unconnected_gradients="zero")
    return np.linalg.norm(np.array(parts)[:, :, 0], axis=-1).T, np.linalg.norm(terms, axis=(1, 2))


@each_cell
@each_engine
@pytest.mark.parametrize("backwards", [False, True])
def test_norms_and_shares_against_a_loop_by_hand(cell, engine, backwards):
    x, mask = normal(3, 6, 2), flags("111111", "110100", "001111")
    ours, stock = twins(cell, x.shape, 19, engine, go_backwards=backwards, name="layer")
    tape = taped(ours, x, lambda y: tf.reduce_sum(y**2), mask=mask)
    norms, shares = np.array(list(tape.norms["layer"].values())), tape.shares["layer"].numpy()
    assert ours.last_engine.name == engine
    assert list(tape.norms["layer"]) == ["h", "c"][: len(norms)]
    assert (np.isnan(norms) == ~mask).all()
    order = slice(None, None, -1 if backwards else 1)
    for row, real in enumerate(mask):
        parts, terms = by_hand(stock.cell, x[row, real][order])
        assert_close(norms[:, row, real], parts[:, order])
        assert_close(shares[row, real], terms[order] / terms.sum())


@each_cell
def test_the_engines_agree_under_dropout(cell):
    x, options = normal(3, 6, 2), {"recurrent_dropout": 0.4, "seed": 0, "name": "layer"}
    tapes = [
        taped(twins(cell, x.shape, 19, e, **options)[0], x, training=True)
        for e in ("fused", "portable")
    ]
    assert_close(*((tape.norms, tape.shares) for tape in tapes))


@each_engine
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_norms_whose_squares_leave_float32(engine, size):
    layer = kg.SimpleRNN(
        4, activation=None, recurrent_initializer="identity", engine=engine, name="rnn"
    )
    norms = taped(layer, normal(1, 3, 2), lambda y: size * tf.reduce_sum(y)).norms["rnn"]["h"]
    np.testing.assert_allclose(norms, [[2 * size] * 3], rtol=1e-6)


def test_names_in_a_model_of_many_parts():
    def block(name):
        return keras.Sequential([keras.layers.GRU(3, return_sequences=True, name="gru")], name=name)

    inputs = keras.Input((5, 3))
    shared = kg.SimpleRNN(3, return_sequences=True, name="shared")
    x = shared(shared(block("b")(block("a")(inputs))))
    x = keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True, name="lstm"))(x)
    cells = [
        keras.layers.GRUCell(2, reset_after=False, name="one"),
        keras.layers.LSTMCell(2, name="two"),
    ]
    model = keras.Model(inputs, keras.layers.RNN(cells, name="stack")(x))
    norms = taped(model, normal(2, 5, 3)).norms
    assert list(norms) == [
        *("a/gru", "b/gru", "shared", "shared.2"),
        *("forward_lstm", "backward_lstm", "stack/one", "stack/two"),
    ]
    assert all(np.all(parts["h"] > 0) for parts in norms.values())
    assert not np.any(norms["forward_lstm"]["c"][:, -1]) and not np.any(
        norms["backward_lstm"]["c"][:, 0]
    )


def test_a_cell_that_knows_nothing_of_us():
    class Halving(keras.Layer):
        state_size = 1

        def call(self, x, states):
            h = x + 0.5 * states[0]
            return h, [h]

    layer = keras.layers.RNN(Halving(), name="rnn")
    assert taped(layer, sequence(1, 2, 4), tf.reduce_sum).norms["rnn"]["h"].numpy().tolist() == [
        [0.25, 0.5, 1]
    ]


def test_a_convolutional_lstm():
    layer = keras.layers.ConvLSTM1D(2, 3, name="conv")
    norms = taped(layer, normal(2, 3, 6, 2), tf.reduce_sum).norms["conv"]
    assert_close(norms["h"][:, -1], np.full(2, 8**0.5))
    assert np.all(norms["c"][:, :-1] > 0)


@each_cell
def test_gradients_and_the_layer_are_left_as_they_were(cell):
    x, (_, layer) = normal(3, 6, 2), twins(cell, (3, 6, 2))
    with tf.GradientTape() as plain:
        total = score(layer(x))
    attributes = set(vars(layer))
    with kg.GradientTape(layer) as tape:
        again = score(layer(x))
    assert_close(
        tape.gradient(again, layer.trainable_weights),
        plain.gradient(total, layer.trainable_weights),
    )
    with pytest.raises(ZeroDivisionError), kg.GradientTape(layer):
        layer(x)
        _ = 1 / 0
    assert set(vars(layer)) == attributes


def test_loss_scaling_is_undone():
    layer, optimizer = (
        sum_rnn(0.5, name="rnn"),
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
    )
    with kg.GradientTape(layer, optimizer=optimizer) as tape:
        loss = optimizer.scale_loss(layer(sequence(1, 2)))
    tape.gradient(loss, layer.trainable_weights)
    assert tape.norms["rnn"]["h"].numpy().tolist() == [[0.5, 1]]


def test_jacobians_still_work_on_it():
    x, layer = tf.constant(sequence(1, 2, 4)), sum_rnn(0.5)
    with kg.GradientTape(layer) as tape:
        tape.watch(x)
        y = layer(x)
    assert np.ravel(tape.jacobian(y, x)).tolist() == [0.25, 0.5, 1]


def test_asking_too_early_or_out_of_sight_is_an_error():
    layer = randomise(twins("GRU", (1, 2, 1))[0])
    with kg.GradientTape(layer) as tape:
        layer(sequence(1, 2))
    with pytest.raises(RuntimeError, match=r"tape\.gradient"):
        _ = tape.norms
    with kg.GradientTape(layer) as tape:
        y = tf.function(layer)(sequence(1, 2), training=True)
    tape.gradient(y, layer.trainable_weights)
    with pytest.raises(ValueError, match=r"tf\.function"):
        _ = tape.norms


@pytest.mark.parametrize("engine", ["fused", "portable"])
def test_the_norms_of_a_gradient_penalty_are_whole_or_refused(engine):
    """With y = h² for one step h = x, the penalty (dy/dx)² is 4·h², whose slope is 8·h."""
    layer, x = sum_rnn(engine=engine, name="rnn"), tf.constant([[[3.0]]])
    with kg.GradientTape(layer) as tape:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = layer(x) ** 2
        penalty = inner.gradient(y, x) ** 2
    tape.gradient(penalty, layer.weights)
    if engine == "portable":
        assert tape.norms["rnn"]["h"] == 24
    else:
        with pytest.raises(ValueError, match='engine="portable"'):
            _ = tape.norms
