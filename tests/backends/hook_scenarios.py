"""Hooks, `diagnose` and `MlflowCallback`, against the closed forms of tests/hooks."""

import re
from pathlib import Path

import keras
import mlflow
import numpy as np
import pytest
from keras import layers, ops
from layer_scenarios import MASK, RNG, randomised
from numpy.testing import assert_allclose

import keras_gates as kg
from keras_gates.tracking import store

BACKEND = keras.backend.backend()
HALVING = np.array([0.125, 0.25, 0.5, 1])
OUTPUT, KERNEL, RECURRENT = 1.875, 1.875, 2.75  # the last state, and its gradients by the weights
X, Y = np.ones((10, 4, 1), "float32"), np.zeros((10, 1), "float32")
SGD = keras.optimizers.SGD


def sum_rnn(weight=0.5, name="rnn", **options):
    """h = x + weight·h."""
    recurrent = keras.initializers.Constant(weight)
    return layers.SimpleRNN(1, None, False, "ones", recurrent, name=name, **options)


def halving_model(optimizer=None, kind=keras.Model, **options):
    model = kind(x := keras.Input((4, 1)), sum_rnn()(layers.Masking()(x)))
    model.compile(optimizer or SGD(0.0), lambda _, y: y, **options)
    return model


class Losses(kg.GradientFlow):
    """Also reads the weights in the middle of an epoch, which on JAX makes Keras fetch them."""

    losses = ()

    def on_record(self, step, record):
        super().on_record(step, record)
        self.losses += (record.loss,)
        assert all(np.isfinite(weight).all() for weight in self.model.get_weights())


def fitted(model, x=X, y=Y, every=1, **options):
    flow = Losses(every)
    model.fit(x, y, callbacks=[flow], **{"batch_size": 4} | options, verbose=0, shuffle=False)
    return flow


def assert_halving(flow, factors, layer="rnn"):
    assert_allclose(flow.norms[layer]["h"], np.outer(factors, HALVING), rtol=1e-6)


def scenario_closed_forms():
    """Batches of 4, 4 and 2. TensorFlow has all this in tests/hooks."""
    if BACKEND == "tensorflow":
        return
    for options in ({}, {"run_eagerly": True}, {"steps_per_execution": 2}):
        inner = SGD(0.0, global_clipnorm=3.33)
        scaling = keras.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=1)
        weights = np.array([0.98, 1.02, 2])
        flow = fitted(halving_model(scaling, **options), sample_weight=weights.repeat(4)[:10])
        assert_halving(flow, weights)
        assert_allclose(flow.losses, weights * OUTPUT, rtol=1e-6)
        assert_allclose(list(flow.weight_norms.values()), np.outer([KERNEL, RECURRENT], weights))
        assert flow.clipped.tolist() == [False, True, True] and not flow.missed
    terms = HALVING * [0, 1, 1.5, 1.75]
    assert_allclose(flow.shares["rnn"][0], terms / terms.sum(), rtol=1e-6)

    model = halving_model(SGD(0.0, gradient_accumulation_steps=2, clipvalue=1.0))
    flow = fitted(model, X[:4], Y[:4], batch_size=1, sample_weight=np.array([1, -0.9, 1, 1]))
    assert flow.clipped.tolist() == [False, False, False, True]

    head = layers.Dense(1, kernel_initializer="ones")
    frozen = sum_rnn(trainable=False, stateful=True)
    model = keras.Sequential([keras.Input((4, 1), batch_size=2), layers.Masking(), frozen, head])
    model.compile(SGD(0.0), lambda _, y: y)
    padded = np.array([[1, 1, 1, 0], [1, 1, 0, 0]], "float32")[..., None]
    assert_allclose(fitted(model, padded, Y[:2]).norms["rnn"]["h"], [[0.375, 0.75, 1, np.nan]])


class MatrixCell(layers.Layer):
    """S = S/2 + x, for a state of (heads, d, d). The output is its sum."""

    state_size, output_size = 12, 1

    def get_initial_state(self, batch_size=None):
        return [ops.zeros((batch_size, 3, 2, 2))]

    def call(self, x, states):
        state = states[0] / 2 + x[:, :, None, None]
        return ops.sum(state, (1, 2, 3))[:, None], [state]


def stack():
    """Its mask is read off differentiated values."""
    cells = [kg.GRUCell(2, name="first"), layers.LSTMCell(2, name="second")]
    both = layers.LSTM(2, return_sequences=True, name="lstm")
    model = keras.Sequential(
        [
            keras.Input((6, 3)),
            layers.Dense(3, use_bias=False),
            layers.Masking(),
            layers.Bidirectional(both),
            kg.RNN(cells, name="rnn"),
        ]
    )
    model.compile(SGD(0.5, clipnorm=0.1), "mse", steps_per_execution=2)
    x = RNG(3).normal(size=(14, 6, 3)) * np.resize(MASK[:3], (14, 6))[..., None]
    return randomised(model), x.astype("float32"), RNG(4).normal(size=(14, 2)).astype("float32")


def scenario_a_masked_stack():
    flow = fitted(*stack(), every=3, batch_size=7, epochs=2)
    assert list(flow.norms) == ["forward_lstm", "backward_lstm", "rnn/first", "rnn/second"]
    assert flow.steps.tolist() == [0, 3] and not flow.missed
    yield "flow", [flow.norms, flow.shares, list(flow.weight_norms.values()), flow.losses]


def scenario_training_is_unchanged():
    if BACKEND == "tensorflow":
        return
    found = []
    for callbacks in ([], [flow := Losses(every=5)]):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.GRU(2, dropout=0.3), layers.Dropout(0.3)])
        model.compile("adam", "mse", metrics=["mae"], steps_per_execution=2)
        x, y = RNG(5).normal(size=(10, 4, 3)), np.ones((10, 2))
        history = model.fit(x, y, 2, 2, 0, callbacks, validation_data=(x, y), shuffle=False)
        found.append([*model.get_weights(), *history.history.values()])
    assert (flow.steps_done, flow.steps.tolist(), flow.missed) == (10, [0, 5], {})
    for plain, watched in zip(*found, strict=True):
        assert_allclose(watched, plain, atol=1e-5)


class Gan(keras.Model):
    """The critic's loss also passes through the generator, and one gradient is by the input."""

    def __init__(self, hides=False):
        super().__init__()
        self.generator = sum_rnn(0.5, "generator", return_sequences=True)
        self.critic, self.hides = sum_rnn(0.0, "critic"), hides
        self.compile(SGD(0.0))
        self.build(X.shape)
        self.optimizer.build(self.trainable_variables)

    def build(self, shape):
        self.generator.build(shape)
        self.critic.build(shape)

    def call(self, x):
        return ops.mean(self.critic(self.generator(x)))

    def train_step(self, *arguments):
        return (self.on_jax if BACKEND == "jax" else self.on_torch)(*arguments)

    def on_torch(self, data):
        (100 * self(data[0].requires_grad_())).backward()
        for factor, part in ((3, self.critic), (-1, self.generator)):
            self.zero_grad()
            (factor * self(data[0])).backward()
            if self.hides and part is self.generator:
                part.weights[0].assign(part.weights[0])
            else:
                self.optimizer.apply([w.value.grad for w in part.weights], part.weights)
        return {}

    def on_jax(self, state, data):
        import jax

        def score(generator, critic, x, factor):
            return factor * self.stateless_call([*generator, *critic], state[1], x)[0]

        arguments = state[0][:2], state[0][2:], data[0]
        jax.grad(score, 2)(*arguments, 100)
        _, by_critic = jax.value_and_grad(score, 1)(*arguments, 3)
        by_generator = jax.grad(jax.jit(score) if self.hides else score)(*arguments, -1)
        apply = self.optimizer.stateless_apply
        apply = jax.jit(apply) if self.hides else apply
        weights, slots = apply(state[2], by_generator + by_critic, state[0])
        return {}, (weights, state[1], slots, state[3])


def scenario_own_train_step():
    if BACKEND == "tensorflow":
        return
    flow = fitted(Gan(), X[:4], Y[:4])
    assert_halving(flow, [1], "generator")
    assert_allclose(flow.norms["critic"]["h"], [[0, 0, 0, 3]])
    assert_allclose(flow.grad_norm, np.linalg.norm([3 * OUTPUT, 3 * 1.75, KERNEL, RECURRENT]))
    assert flow.losses == (3 * OUTPUT,) and not flow.missed

    with pytest.warns(UserWarning, match="could not record"):
        flow = fitted(Gan(hides=True), X[:4], Y[:4])
    assert np.isnan(flow.grad_norm) and "generator" in flow.missed["the gradient's norm"]
    if BACKEND == "jax":
        assert list(flow.norms) == ["critic"] and 'the flow of "generator"' in flow.missed


class Penalised(keras.Model):
    """Its loss is the sum of the squares of the output's gradient by the input."""

    def train_step(self, *arguments):
        if BACKEND == "torch":
            import torch

            x = arguments[0][0].requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
            weights = [weight.value for weight in self.weights]
            self.optimizer.apply(torch.autograd.grad((slope**2).sum(), weights), self.weights)
            return {}
        import jax

        (weights, others, slots, metrics), (x, _) = arguments

        def penalty(weights):
            slope = jax.grad(lambda x: self.stateless_call(weights, others, x)[0].sum())(x)
            return (slope**2).sum()

        weights, slots = self.optimizer.stateless_apply(slots, jax.grad(penalty)(weights), weights)
        return {}, (weights, others, slots, metrics)


def scenario_a_gradient_of_a_gradient():
    """The penalty is k²·(1 + r² + r⁴ + r⁶), for the kernel k = 1 and recurrent kernel r = 1/2."""
    if BACKEND == "tensorflow":
        return
    model = halving_model(SGD(1.0), Penalised)
    with pytest.warns(match="flow"):
        flow = fitted(model, X[:1], Y[:1])
    gradient = np.array([2 * np.sum(HALVING**2), 2 * 0.5 + 4 * 0.5**3 + 6 * 0.5**5])
    assert_allclose(np.ravel(model.get_weights()), [1, 0.5] - gradient)
    assert_allclose(flow.grad_norm, np.linalg.norm(gradient), rtol=1e-6)
    assert not flow.norms  # rather than a part of the truth


def scenario_own_loop():
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match="GradientTape"):
            kg.FlowMonitor(sum_rnn())
        return
    model = keras.Sequential([keras.Input((4, 1)), sum_rnn()])
    x = ops.ones((2, 4, 1))
    if BACKEND == "torch":
        import torch

        weights = [weight.value for weight in model.weights]
        for differentiate in (torch.Tensor.backward, lambda y: torch.autograd.grad(y, weights)):
            with kg.FlowMonitor(model) as monitor:
                differentiate(model(x).sum())
            assert_allclose(monitor.norms["rnn"]["h"], [HALVING] * 2)
        assert_allclose([w.grad.item() for w in weights], [2 * KERNEL, 2 * RECURRENT])
    else:
        import jax

        def loss(weights):
            return model.stateless_call(weights, state, x)[0].sum()

        def step(weights, gradient=jax.grad(loss)):  # noqa: B008
            with kg.FlowMonitor(model) as monitor:
                return gradient(weights), monitor.norms

        weights, state = ([v.value for v in vs] for vs in (model.weights, model.variables[2:]))
        gradients, norms = jax.jit(step)(weights)
        assert_allclose(norms["rnn"]["h"], [HALVING] * 2)
        assert_allclose(np.ravel(gradients), [2 * KERNEL, 2 * RECURRENT])
        with pytest.raises(ValueError, match=r"no further `jax\.jit`"):
            step(weights, jax.jit(jax.grad(loss)))
    with pytest.raises(ValueError, match="No gradient"), kg.FlowMonitor(model) as monitor:
        model(x), monitor.norms


def scenario_the_docs_loop():
    """The gradient of the mean square by the last state is 2·output / batch."""
    page = (Path(__file__).parents[2] / "docs" / "hooks.md").read_text(encoding="utf-8")
    for example in re.findall(rf"(?s)```py\n# KERAS_BACKEND={BACKEND}\n(.*?)```", page):
        (model := halving_model()).compile(loss="mse")
        exec(example, names := {"kg": kg, "model": model, "x": X, "y": Y})
        assert_allclose(names["norms"]["rnn"]["h"], [HALVING * 2 * OUTPUT / 10] * 10, rtol=1e-6)
    assert BACKEND == "tensorflow" or names


def scenario_diagnosis():
    """A backward LSTM under a mask, and then a matrix state that is a running sum of ones."""
    lstm = layers.LSTM(2, return_sequences=True, go_backwards=True, name="lstm")
    x, ones = keras.Input((6, 3)), keras.Input((6, 1))
    outputs = lstm(layers.Masking()(x))[:, -1] + kg.RNN(MatrixCell(), name="matrix")(ones)
    data = [RNG(3).normal(size=(3, 6, 3)) * MASK[:3, :, None], np.ones((3, 6, 1))]
    found = kg.diagnose(randomised(keras.Model([x, ones], outputs)), data, with_context=False)
    layer = found.layers["lstm"]
    yield "lstm", [layer.states, layer.lyapunov, layer.spectral_radius, layer.input_size]
    yield "gates", [layer.gates, layer.saturated, layer.time_scales, layer.log10_forget_product]
    layer, sums = found.layers["matrix"], 2 - 0.5 ** np.arange(6)
    assert_allclose(layer.states["h"], np.broadcast_to(sums[:, None], (3, 6, 12)))
    assert_allclose(layer.lyapunov, np.log(0.5))


def scenario_causes():
    """The target is the first input, and a forget gate of 1/2 has lost it long before the end."""
    lstm = layers.LSTM(2, recurrent_initializer="zeros", unit_forget_bias=False, name="lstm")
    model = keras.Sequential([keras.Input((24, 1)), lstm, layers.Dense(1, None, False, "ones")])
    lstm.cell.kernel.assign([[0, 0, 0, 0, 0.1, 0.1, 0, 0]])
    model.compile("sgd", "mse")
    x = RNG(4).normal(size=(128, 24, 1)).astype("float32")
    found = kg.diagnose(model, x, x[:, 0], with_context=False)
    assert_allclose(found.layers["lstm"].gates["f"], 0.5)
    assert_allclose(found.layers["lstm"].time_scales, 1 / np.log(2), 1e-6)
    assert [(cause.name, cause.layer) for cause in found.causes] == [("short-time-scales", "lstm")]


def scenario_mlflow():
    if BACKEND == "tensorflow":
        return
    x = RNG(6).normal(size=(8, 4, 1)).astype("float32")
    callback = kg.MlflowCallback(x)
    halving_model().fit(X[:8], Y[:8], 4, verbose=0, callbacks=[callback])
    assert not callback.missed, callback.missed
    run = mlflow.MlflowClient(store.default_uri()).get_run(callback.run_id)
    expected = {
        "loss": OUTPUT,
        "grad_norm": np.hypot(KERNEL, RECURRENT),
        "flow/rnn/h/log10_first_step": np.log10(0.125),
        "why/rnn/lyapunov": np.log(0.5),
    }
    assert_allclose([run.data.metrics[key] for key in expected], list(expected.values()), 1e-6)
    assert run.info.status == "FINISHED" and f"version.{BACKEND}" in run.data.params
