"""Cells that users write."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from support import assert_close, normal, outputs_and_gradients, randomise

import keras_gates as kg

X = normal(4, 3, 2)


def cell_of(update, **attributes):
    attributes = {"gates": ("a", "b"), "unit_weights": {"p": "ones"}} | attributes
    return type(
        "Own", (kg.Cell,), {"update": lambda self, x, r, s, w: update(x, r, s, w), **attributes}
    )


def both_engines(kind):
    layers = [
        kg.RNN(kind(7), return_sequences=True, engine=engine) for engine in ("auto", "portable")
    ]
    for layer in layers:
        layer.build(X.shape)
    assert_close(*(outputs_and_gradients(randomise(layer), X) for layer in layers))
    return layers[0].last_engine


OPS = {
    "trigonometry": lambda a, b: ops.sin(a) * ops.cos(b) + ops.sinh(a / 4) - ops.cosh(b / 4),
    "extremes": lambda a, b: ops.maximum(a, b) - 0.5 * ops.minimum(a, 0.1) + ops.clip(b, -0.3, 0.3),
    "powers": lambda a, b: (
        ops.tanh(a) ** 3 + ops.power(ops.abs(a) + 0.5, ops.tanh(b)) + 2 ** ops.tanh(b)
    ),
    "roots": lambda a, b: a * ops.rsqrt(ops.square(b) + 1) + ops.reciprocal(ops.sqrt(a * a + 2)),
    "logs": lambda a, b: ops.logaddexp(a, b) - ops.log(1 + b * b) + ops.erf(a),
    "choices": lambda a, b: (
        ops.where(ops.logical_or(a > b, b <= -0.2), a, -b) + ops.cast(a != b, "float32")
    ),
    "steps": lambda a, b: a + ops.stop_gradient(ops.round(a) - a) + ops.sign(b) * ops.floor(b) * b,
    "constants": lambda a, b: (
        ops.ones_like(a) - ops.zeros_like(b) + ops.tanh(a * b) * np.float32(0.5)
    ),
    "arrays": lambda a, b: np.arange(7, dtype="f") * ops.tanh(a) + ops.sqrt(2.0) * ops.tanh(b),
    "equality": lambda a, b: ops.where(ops.relu(a) == 0, b, a) + ops.round(b, 1),
    "tensorflow": lambda a, b: tf.where(
        tf.greater(a, 0), tf.nn.gelu(b), tf.clip_by_value(tf.nn.leaky_relu(a, alpha=0.3), -0.1, 1)
    ),
    "more of tensorflow": lambda a, b: tf.add_n(
        [tf.ones_like(a), tf.math.squared_difference(tf.identity(a), b) / 9, tf.truediv(b, 2.0)]
    ),
    "fills": lambda a, b: ops.ones(ops.shape(a)) - ops.full(ops.shape(b), 0.3) * ops.tanh(a * b),
    "pieces": lambda a, b: (
        ops.select([a > 0, b > 0], [a, b], 0.5) + ops.heaviside(a, b) * ops.trunc(b) * a**0
    ),
    "merging layers": lambda a, b: keras.layers.Average()([a, keras.layers.Multiply()([a, b])]),
    "norms": lambda a, b: (
        ops.layer_normalization(a, epsilon=0.1) + ops.rms_normalization(b) * ops.normalize(a)
    ),
    "moments": lambda a, b: (
        a * ops.std(a, 1, keepdims=True)
        + ops.max(a, -1)[:, None]
        - ops.norm(a + b, axis=1)[..., None]
    ),
    "moves": lambda a, b: ops.concatenate(
        [b[:, -2:], ops.stack(ops.unstack(a, axis=1)[::2], -1), ops.expand_dims(b[:, 3], 1)], 1
    ),
    "products": lambda a, b: (
        (
            ops.einsum("...i,...ij->...j", a, outer := ops.tanh(a[:, :, None] * b[:, None]))
            + ops.squeeze(ops.swapaxes(outer, 1, 2) @ ops.tanh(b)[..., None], -1)
            + ops.einsum("bij,bjk->bki", outer, outer)[:, 0]
        )
        / 20
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_ops_are_fused(name):
    kind = cell_of(lambda x, r, s, w: OPS[name](x.a + r.a, x.b * r.b + w.p * ops.tanh(s.h)))
    assert both_engines(kind).name == "fused"


@pytest.mark.parametrize(
    "update",
    [
        lambda x, r, s, w: ops.tanh(x.a + r.a) * x.a + (r.b + x.b),
        lambda x, r, s, w: ops.tanh(x.a + r.b),
        lambda x, r, s, w: x.b,
    ],
    ids=["a part used twice", "crossed and unused parts", "no update at all"],
)
def test_parts_are_merged_only_where_that_is_safe(update):
    assert both_engines(cell_of(update)).name == "fused"


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda h: h / ops.maximum(ops.norm(h, axis=1, keepdims=True), 2), 0.5),
        (lambda h: h / (ops.std(h, 1, keepdims=True) + 2) + h**0, 0.5),
        (lambda h: ops.celu(h, 0.3) + ops.elu(h, 0.5), 1.5),
    ],
)
def test_slopes_at_a_state_of_zeros(function, slope):
    kind = cell_of(lambda x, r, s, w: (function(s.c), s.c), states=("h", "c"))
    with tf.GradientTape() as tape:
        tape.watch(zeros := tf.zeros((4, 7)))
        y = kg.RNN(kind(7), engine="fused")(X, initial_state=[zeros, zeros])
    assert_close(tape.gradient(y, zeros), np.full((4, 7), slope))


def test_several_outputs():
    update = lambda x, r, s, w: (ops.tanh(x.a + r.a + s.c), s.c / 2 + x.b)  # noqa: E731
    kind = cell_of(update, states=("h", "c"), outputs=("c", "h"))
    assert both_engines(kind).name == "fused"
    y, h, c = kg.RNN(kind(3), return_state=True)(X)
    assert_close(y, np.hstack([c, h]), 0)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda x, r, s, w: ops.tanh(x.a + r.a - ops.mean(x.b, 0)), "mixes the examples"),
        (lambda x, r, s, w: ops.reshape(ops.reshape(x.a, (-1, 1)), (-1, 7)), "mixes the examples"),
        (lambda x, r, s, w: x.a * np.arange(28, dtype="f").reshape(4, 7), "mixes the examples"),
        (lambda x, r, s, w: ops.flip(ops.tanh(x.a + r.a), -1), "Flip"),
        (lambda x, r, s, w: x.a if ops.max(s.h) > 0 else x.b, "mixes the examples"),
        (lambda x, r, s, w: tf.math.cumsum(x.a, 1), "outside `keras.ops`"),
    ],
)
def test_anything_else_falls_back_with_the_reason(update, reason):
    engine = both_engines(cell_of(update))
    assert engine.name == "portable" and reason in engine.reason


def test_any_weight_of_the_cell_may_be_read():
    class Scaled(kg.Cell):
        def build(self, shape):
            super().build(shape)
            self.scale = self.add_weight((), "ones")

        def update(self, x, r, state, w):
            return self.scale * ops.tanh(x.h + r.h) * ops.sigmoid(self.scale)

    assert both_engines(Scaled).name == "fused"


@pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize(
    "noise",
    [
        lambda cell: keras.random.normal((7,), seed=cell.seed_generator),
        lambda _: tf.random.normal([7]),
    ],
)
def test_noise_that_all_examples_share_is_drawn_at_each_step(noise, mode):
    kind = cell_of(lambda x, r, s, w: 0 * x.a + noise(layer.cell))
    layer = kg.RNN(kind(7), return_sequences=True)
    layer.build(X.shape)
    assert np.all(np.diff(mode(lambda: layer(X, training=True))(), axis=1))
    assert "random numbers" in layer.last_engine.reason


def test_tracing_leaves_no_mark_on_keras():
    slope = keras.layers.LeakyReLU(0.1)
    layer = kg.RNN(cell_of(lambda x, r, s, w: slope(ops.add(x.a, r.a)))(3), engine="fused")
    before = keras.layers.Add().name
    layer(X)
    assert int(keras.layers.Add().name[4:]) == int(before[4:] or 0) + 1
    assert not slope._inbound_nodes


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="tuple of distinct Python names"):
        cell_of(None, gates="ab")(3)
    with pytest.raises(ValueError, match=r"outputs names \['c'\]"):
        cell_of(None, outputs=("c",))(3)
    with pytest.raises(ValueError, match="one tensor for each of states"):
        kg.RNN(cell_of(lambda x, r, s, w: (x.a, x.b))(3))(X)
    with pytest.raises(NotImplementedError, match="must define update"):
        kg.RNN(kg.Cell(3))(X)


def test_settings_and_inner_layers_are_saved(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Damped(kg.Cell):
        unit_weights = {"offset": "random_normal"}

        def __init__(self, units, damping=0.5, **kwargs):
            super().__init__(units, **kwargs)
            self.damping, self.dense = damping, keras.layers.Dense(units)  # which no `build` builds

        def update(self, x, r, state, w):
            return self.damping * state.h + ops.tanh(self.dense(x.h + r.h) + w.offset)

    model = keras.Sequential([keras.Input((3, 2)), kg.RNN(Damped(3, damping=0.9), engine="fused")])
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X), 0)


def test_an_argument_that_would_be_lost_is_refused():
    class Forgetful(kg.Cell):
        def __init__(self, units, leak=0.5, **kwargs):
            super().__init__(units, **kwargs)

    with pytest.raises(ValueError, match=r"self\.leak"):
        Forgetful(3, leak=0.9).get_config()


def test_a_constant_is_read_anew_wherever_it_is_kept():
    constants = {"leak": 0.1}
    layer = kg.RNN(cell_of(lambda x, r, s, w: ops.tanh(x.a) + constants["leak"] * s.h)(3))
    before = layer(X)
    constants["leak"] = 0.9
    assert_close(layer(X), keras.layers.RNN(layer.cell)(X))
    assert layer.last_engine.name == "fused" and np.abs(layer(X) - before).max() > 0.01


def test_dropout_inside_an_update_acts_in_training_after_inference():
    activation = keras.Sequential(
        [keras.layers.Activation("tanh"), keras.layers.Dropout(0.5, seed=0)]
    )
    layer = kg.SimpleRNN(50, activation=activation)
    assert np.all(layer(X) != 0) and layer.last_engine.name == "fused"
    assert 0.3 < np.mean(layer(X, training=True) == 0) < 0.7


def test_a_state_of_truth_values_and_a_scalar_unit_value():
    kind = cell_of(lambda x, r, s, w: x.a + r.a > w.level, unit_values=lambda self: {"level": 0.1})
    layer = kg.RNN(kind(7), engine="fused")
    assert_close(layer(X), keras.layers.RNN(layer.cell)(X), 0)
    assert set(np.unique(layer(X))) == {0, 1}


def test_a_readout_must_declare_its_width():
    kind = cell_of(lambda x, r, s, w: x.a, readout=lambda self, outputs, inputs: outputs[..., :2])
    with pytest.raises(ValueError, match="output_size"):
        kg.RNN(kind(3))(X)
    (cell := kind(3)).output_size = 2
    assert kg.RNN(cell)(X).shape == kg.RNN(cell).compute_output_shape(X.shape) == (4, 2)


def test_diagnosis_of_a_cell_that_works_across_units():
    kind = cell_of(
        lambda x, r, s, w: ops.sigmoid(x.a - ops.mean(x.a, 1, keepdims=True)) * s.h + x.b
    )
    model = keras.Sequential([keras.Input((3, 2)), kg.RNN(kind(1), name="own")])
    assert np.all(kg.diagnose(model, X).layers["own"].gates["a"] == 0.5)


def test_diagnosis_sees_a_gate_in_its_complement_and_memory_in_any_state():
    def dynamics(update):
        layer = kg.RNN(cell_of(update, states=("h", "slow"))(2), name="own")
        return kg.diagnose(keras.Sequential([keras.Input((3, 2)), layer]), X).layers["own"]

    gated = dynamics(lambda x, r, s, w: ((1 - ops.sigmoid(x.a)) * s.h + x.b, s.slow))
    assert list(gated.gates) == ["a"]
    leaky = dynamics(lambda x, r, s, w: (ops.tanh(r.a + s.slow @ np.eye(2)), s.slow / 2 + x.b))
    assert not leaky.is_ungated
