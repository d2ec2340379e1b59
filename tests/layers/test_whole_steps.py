"""Cells with several products, sums over units, heads and matrix states."""

import keras
import numpy as np
import pytest
import rich_cells
import tensorflow as tf
from keras import ops
from support import assert_close, flags, normal, outputs_and_gradients, randomise, score

import keras_gates as kg
from keras_gates.compiler.cpu.runtime import memory

X, MASK = normal(3, 40, 4), np.tile(flags("11111", "01101", "00111"), 8)

each_rich_cell = pytest.mark.parametrize("kind", rich_cells.ALL)


def layer_of(kind, engine="fused", dropout=0.0, **options):
    cell = kind(6, dropout=dropout, recurrent_dropout=dropout, seed=0)
    layer = kg.RNN(cell, engine=engine, name="rnn", **options)
    layer.build(X.shape)
    return randomise(layer)


@each_rich_cell
def test_against_numpy(kind):
    layer = layer_of(kind, return_sequences=True)
    assert_close(layer(X), np.array([list(layer.cell.in_numpy(example)) for example in X]), 1e-4)


@each_rich_cell
@pytest.mark.parametrize("sequences", [False, True])
def test_gradients_are_those_of_the_stock_loop(kind, sequences):
    options = {"return_sequences": sequences, "go_backwards": sequences, "return_state": True}
    ours = layer_of(kind, dropout=0.3, **options)
    stock = keras.layers.RNN(layer_of(kind, dropout=0.3).cell, **options)
    stock.supports_masking = True
    states = [normal(3, size, seed=n) for n, size in enumerate(ours.state_size)]
    call = {"mask": MASK[:, :20], "training": True}
    found = [outputs_and_gradients(layer, X[:, :20], states, **call) for layer in (ours, stock)]
    assert_close(*found, 1e-4)


@pytest.mark.parametrize(
    "kind", [*rich_cells.ALL, lambda n, **o: kg.GRUCell(n, reset_after=False, **o)]
)
def test_hooks_truncation_and_second_order_are_those_of_the_loop(kind):
    def found(engine):
        layer = kg.truncate_bptt(layer_of(kind, engine, 0.3, return_sequences=True), 3)
        with tf.GradientTape() as outer:
            with kg.GradientTape(layer) as tape:
                loss = score(layer(X[:, :5], training=True))
            size = sum(tf.reduce_sum(g**2) for g in tape.gradient(loss, layer.trainable_weights))
        shares = [tape.shares["rnn"]]
        if layer.cell.recurrent_kernel is None or kind is rich_cells.RungeKutta:
            assert np.isnan(shares.pop()).all()
        return tape.norms, shares, outer.gradient(size, layer.trainable_weights)

    assert_close(found("fused"), found("portable"), 2e-4)


def test_the_hooks_leave_out_a_cell_that_the_step_calls():
    class Nested(kg.Cell):
        def __init__(self, units, **kwargs):
            super().__init__(units, **kwargs)
            self.inner = kg.SimpleRNNCell(units)

        def update(self, x, r, state, w):
            return self.inner(x.h + r.h, [state.h])[0]

    def shares(engine):
        with kg.GradientTape(layer := layer_of(Nested, engine)) as tape:
            loss = score(layer(X[:, :5]))
        tape.gradient(loss, layer.trainable_weights)
        return tape.shares

    assert_close(shares("portable"), shares("fused"))


def test_a_length_of_zero_that_is_not_used_leaves_the_gradient_finite():
    class Bounded(kg.Cell):
        def update(self, x, r, state, w):
            return x.h + r.h / ops.maximum(ops.sqrt(ops.sum(r.h**2, -1, keepdims=True)), 1.0)

    both = (layer_of(Bounded, engine) for engine in ("fused", "portable"))
    assert_close(*(outputs_and_gradients(layer, X[:, :3]) for layer in both))


@pytest.mark.parametrize("units", [4, 8])
def test_rows_shorter_than_a_vector_leave_their_neighbours_alone(units):
    layer = kg.RNN(rich_cells.DeltaNet(units), engine="fused")
    both = layer, keras.layers.RNN(layer.cell)
    assert_close(*(outputs_and_gradients(one, X[:, :5]) for one in both), 1e-4)


def test_a_scalar_weight_is_trained_under_xla():
    class Scaled(kg.Cell):
        def build(self, shape):
            super().build(shape)
            self.scale = self.add_weight(())

        def update(self, x, r, state, w):
            return self.scale * ops.tanh(x.h + r.h)

    layer = layer_of(Scaled)
    compiled = tf.function(lambda: outputs_and_gradients(layer, X), jit_compile=True)
    assert_close(compiled(), outputs_and_gradients(keras.layers.RNN(layer.cell), X))


def test_a_matrix_state_is_not_kept_for_each_step(monkeypatch):
    layer, x = kg.RNN(rich_cells.DeltaNet(64), engine="fused"), normal(4, 4000, 4)
    sizes, empty = [], memory.empty
    monkeypatch.setattr(memory, "empty", lambda *a: sizes.append((m := empty(*a)).nbytes) or m)
    gradients = outputs_and_gradients(layer, x)[1:]
    assert all(np.isfinite(g).all() and np.any(g) for g in gradients)
    assert 0 < sum(sizes) < 4 * 4000 * layer.state_size[0] * 4 / 10


def test_a_matrix_state_is_carried_fitted_and_saved(tmp_path):
    whole = layer_of(rich_cells.DeltaNet, return_sequences=True)
    pieces = layer_of(rich_cells.DeltaNet, return_sequences=True, stateful=True)
    assert_close(np.hstack([pieces(X[:, :9]), pieces(X[:, 9:])]), whole(X))
    model = keras.Sequential([keras.Input((None, 4)), whole, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.03), "mse")
    losses = model.fit(X, X[..., :1], epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"DeltaNet": rich_cells.DeltaNet})
    assert_close(loaded(X), model(X), 0)


def diagnosed(kind):
    layer = layer_of(kind)
    return layer.cell, kg.diagnose(keras.Sequential([keras.Input((40, 4)), layer]), X).layers["rnn"]


def test_gates_are_read_through_a_layer_norm():
    _, dynamics = diagnosed(rich_cells.LayerNormLSTM)
    assert list(dynamics.gates) == ["i", "f", "o"]
    assert_close(dynamics.time_scales, -1 / np.log(dynamics.gates["f"].mean(axis=(0, 1))), 1e-4)


def test_a_matrix_has_time_scales_only_if_its_entries_decay_each_alone():
    cell, dynamics = diagnosed(rich_cells.SelectiveScan)
    kernel, bias, log_decay, _ = cell.get_weights()
    rates = np.logaddexp(0, X @ kernel + bias)[..., None, :6] * np.exp(log_decay)
    assert_close(dynamics.time_scales, -1 / np.log(np.exp(-rates).mean(axis=(0, 1))).ravel(), 1e-4)
    _, dynamics = diagnosed(rich_cells.DeltaNet)
    assert dynamics.time_scales is None and not dynamics.is_ungated


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, x, s, w: w.project(x)}, r"must return \(output, new states\)"),
        ({"step": lambda self, x, s, w: (x, s.h)}, "output_size"),
        ({"step": lambda self, x, s, w: (s.h, x)}, "state_shapes"),
        ({"step": lambda self, x, s, w: (s.h, w.recur(s.h, "z"))}, "names among gates"),
        ({"state_shapes": {"s": (2, 2)}}, "parts among"),
        ({"state_shapes": {"h": 4}}, "tuple of lengths"),
    ],
)
def test_mistakes_are_named(members, message):
    with pytest.raises(ValueError, match=message):
        kg.RNN(type("Own", (kg.Cell,), members)(6))(X)


def test_of_update_and_step_the_later_override_runs():
    class Annealed(kg.JANETCell):
        def step(self):
            raise AssertionError("This is no step of the recurrence.")

    class Constant(kg.JANETCell):
        def step(self, x, state, w):
            return ops.ones_like(state.h), state.h

    assert_close(layer_of(Annealed)(X), layer_of(kg.JANETCell)(X), 0)
    assert np.all(layer_of(Constant)(X) == 1)
