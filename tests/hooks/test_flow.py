"""Norms during `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, each_cell, normal, randomise, sum_rnn

import keras_gates as kg

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")  # of stock layers

HALVING = [0.125, 0.25, 0.5, 1]
X, Y = np.ones((10, 4, 1), "float32"), np.zeros((10, 1), "float32")


def halving_model(library=keras.layers, optimizer=None, loss=lambda _, y: y, **options):
    layers = [keras.layers.Masking(), sum_rnn(0.5, library, name="rnn")]
    model = keras.Sequential([keras.Input((None, 1)), *layers])
    model.compile(optimizer or keras.optimizers.SGD(0.0), loss, **options)
    return model


def fitted(model, x=X, y=Y, flow=None, **options):
    flow = flow or kg.GradientFlow()
    model.fit(x, y, **{"batch_size": 4, "verbose": 0, "shuffle": False} | options, callbacks=[flow])
    return flow


@pytest.mark.parametrize("library", [keras.layers, kg], ids=["stock", "ours"])
@pytest.mark.parametrize(
    "options",
    [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 2}],
    ids=str,
)
def test_every_step_of_a_first_and_a_second_fit(library, options):
    model = halving_model(library, **options)
    model.fit(X, Y, verbose=0)
    for _ in range(2):
        flow = fitted(model, epochs=2)
        assert flow.steps.tolist() == list(range(6))
        assert_close(flow.norms["rnn"]["h"], np.array([HALVING] * 6))


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_every_nth_step_over_two_fits(steps_per_execution):
    model, flow = halving_model(steps_per_execution=steps_per_execution), kg.GradientFlow(every=4)
    for _ in range(2):
        fitted(model, flow=flow, epochs=2)
    assert flow.steps.tolist() == [0, 4, 8]
    assert model.optimizer.iterations.numpy() == 12


def test_two_callbacks_at_once():
    flows = [kg.GradientFlow(every=2), kg.GradientFlow(every=3)]
    halving_model().fit(X, Y, batch_size=2, verbose=0, callbacks=flows)
    assert [flow.steps.tolist() for flow in flows] == [[0, 2, 4], [0, 3]]


def test_padding_counts_in_no_mean_and_lengths_may_vary():
    def batches():
        yield np.array([[1, 1, 1, 0], [1, 1, 0, 0]], "float32")[..., None], Y[:2]
        yield X[:2, :2], Y[:2]

    signature = tf.TensorSpec((None, None, 1)), tf.TensorSpec((None, 1))
    data = tf.data.Dataset.from_generator(batches, output_signature=signature)
    flow = fitted(halving_model(), data, None, batch_size=None, steps_per_epoch=2)
    expected = [[0.375, 0.75, 1, np.nan], [0.5, 1, np.nan, np.nan]]
    np.testing.assert_array_equal(flow.norms["rnn"]["h"], expected)


def test_a_summed_loss_has_no_batch_factor_to_undo():
    model = halving_model(loss=[keras.losses.MeanAbsoluteError(reduction="sum")])
    assert_close(fitted(model).norms["rnn"]["h"], np.array([HALVING] * 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_loss_scaling_is_undone(dynamic):
    optimizer = keras.optimizers.SGD(0.0, loss_scale_factor=None if dynamic else 64.0)
    if dynamic:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=1)
    flow = fitted(halving_model(optimizer=optimizer))
    assert_close(flow.norms["rnn"]["h"], np.array([HALVING] * 3))
    assert_close(flow.grad_norm, np.full(3, np.hypot(1.875, 2.75)))


def test_mixed_precision():
    model = keras.Sequential([keras.Input((4, 1)), sum_rnn(0.5, name="rnn", dtype="mixed_float16")])
    model.compile(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.0), 256.0), lambda _, y: y
    )
    assert_close(fitted(model).norms["rnn"]["h"], np.array([HALVING] * 3))


def test_a_frozen_first_layer():
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((4, 1)), sum_rnn(0.5, name="rnn", trainable=False), head])
    model.compile(keras.optimizers.SGD(0.0), lambda _, y: y)
    assert_close(fitted(model).norms["rnn"]["h"], np.array([HALVING] * 3))


def test_weight_norms_are_those_before_clipping():
    ids, y = np.array([[1, 1, 2], [2, 1, 1]]), normal(2, 3)
    model = randomise(
        keras.Sequential(
            [keras.Input((3,), dtype="int32"), keras.layers.Embedding(4, 2), kg.GRU(3)]
        )
    )
    model.compile(keras.optimizers.SGD(0.0, global_clipnorm=1e-3), "mse")
    with tf.GradientTape() as tape:
        loss = model.compute_loss(ids, y, model(ids))
    gradients = [
        tf.convert_to_tensor(g).numpy() for g in tape.gradient(loss, model.trainable_weights)
    ]
    flow = fitted(model, ids, y)
    assert list(flow.weight_norms) == [weight.path for weight in model.trainable_weights]
    assert_close(
        [norms[0] for norms in flow.weight_norms.values()], list(map(np.linalg.norm, gradients))
    )
    assert flow.clipped.tolist() == [True]
    model.compile(keras.optimizers.SGD(0.0, global_clipnorm=1e3), "mse")
    assert fitted(model, ids, y).clipped.tolist() == [False]


def test_shares_of_the_recurrent_gradient():
    """Step t adds ∂L/∂h_t · h_{t−1}."""
    terms = np.array(HALVING) * [0, 1, 1.5, 1.75]
    assert_close(fitted(halving_model()).shares["rnn"][0], terms / terms.sum())


@each_cell
@pytest.mark.parametrize("library", [keras.layers, kg], ids=["stock", "ours"])
def test_what_is_trained_does_not_change(cell, library):
    x, y, results = normal(12, 5, 2), normal(12, 4), []
    for callbacks in ([], [kg.GradientFlow(every=2)]):
        keras.utils.set_random_seed(0)
        layer = getattr(library, cell)(4, dropout=0.2, recurrent_dropout=0.2)
        model = keras.Sequential([keras.Input((5, 2)), layer])
        model.compile("adam", "mse", metrics=["mae"])
        history = model.fit(
            x, y, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=callbacks
        )
        results.append([model.get_weights(), history.history])
    assert_close(*results, 0 if library is kg else 1e-5)


def test_the_model_is_as_it_was_after_an_exception():
    model = halving_model()
    model.fit(X, Y, verbose=0)
    parts = (model, model.optimizer, model.layers[1])
    function, attributes = model.train_function, [set(vars(part)) for part in parts]
    failing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (1 - batch))
    failing.async_safe = False
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, batch_size=2, verbose=0, callbacks=[kg.GradientFlow(), failing])
    assert model.train_function is function
    assert [set(vars(part)) for part in parts] == attributes


def test_a_subclassed_model_with_its_own_step():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = sum_rnn(0.5, keras.layers, name="rnn")

        def call(self, x):
            return self.rnn(x)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(data[0]))
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.weights), self.weights, strict=True)
            )
            return {"loss": loss}

    model = Own()
    model.compile(keras.optimizers.SGD(0.0))
    assert_close(fitted(model).norms["rnn"]["h"], np.array([HALVING] * 3))


def test_a_long_record_is_thinned_evenly():
    flow = fitted(halving_model(), flow=kg.GradientFlow(max_bytes=20_000), batch_size=1, epochs=20)
    assert 7 <= len(flow.steps) <= 16
    assert flow.steps.tolist() == list(range(0, 200, flow.steps[1]))
    assert flow.norms["rnn"]["h"].shape == (len(flow.steps), 4)


def test_a_model_with_no_recurrent_layer_is_refused():
    model = keras.Sequential(
        [keras.Input((4, 1)), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="No recurrent layer"):
        fitted(model)
