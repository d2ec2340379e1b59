"""`GradientFlow` with the data, optimisers and training steps that aren't the plainest."""

import itertools
import pickle
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, randomise, run_python, sum_rnn

import keras_gates as kg

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out of data")

HALVING = np.array([0.125, 0.25, 0.5, 1])
X, Y = np.ones((14, 4, 1), "float32"), np.zeros((14, 1), "float32")
OUTPUT, KERNEL, RECURRENT = 1.875, 1.875, 2.75  # the last state, and its gradients by the weights
SGD = keras.optimizers.SGD
each_mode = pytest.mark.parametrize(
    "mode", [{}, {"run_eagerly": True}, {"jit_compile": True}], ids=["graph", "eager", "xla"]
)


def identity(_, y):
    return y


def halving_model(optimizer=None, **options):
    model = keras.Sequential([keras.Input((4, 1)), sum_rnn(0.5, name="rnn")])
    model.compile(optimizer or SGD(0.0), identity, **options)
    return model


def with_step(step, optimizer=None, layer=None, **options):
    """A model of one halving layer, whose `train_step` is `step(model, x)`."""

    class Own(keras.Model):
        def train_step(self, data):
            step(self, data[0])
            return {"loss": tf.constant(-1.0)}

    x = keras.Input((4, 1))
    model = Own(x, (layer or sum_rnn(0.5, name="rnn"))(x))
    model.compile(optimizer or SGD(0.0), **options)
    return model


class Losses(kg.GradientFlow):
    def __init__(self, **options):
        super().__init__(**options)
        self.losses = []

    def on_record(self, step, record):
        super().on_record(step, record)
        self.losses.append(record.loss)


def fitted(model, x=X[:4], y=Y[:4], flow=None, callbacks=(), **options):
    flow = flow or Losses()
    options = {"batch_size": None if y is None else 2, "verbose": 0, "shuffle": False} | options
    model.fit(x, y, callbacks=[flow, *callbacks], **options)
    return flow


def assert_halving(flow, factor=1, layer="rnn"):
    assert len(flow.steps)
    assert_close(flow.norms[layer]["h"], np.tile(factor * HALVING, (len(flow.steps), 1)))


def seven_batches():
    signature = tf.TensorSpec((2, 4, 1)), tf.TensorSpec((2, 1))
    return tf.data.Dataset.from_generator(
        lambda: itertools.repeat((X[:2], Y[:2]), 7), output_signature=signature
    )


class Seven(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return X[:2], Y[:2]


SOURCES = {
    "generator": lambda: {"x": seven_batches()},
    "endless": lambda: {"x": seven_batches().repeat(), "steps_per_epoch": 4},
    "running out": lambda: {"x": seven_batches(), "steps_per_epoch": 5},
    "PyDataset in parts": lambda: {"x": Seven(), "steps_per_epoch": 4},
    "resumed, validated": lambda: {"x": Seven(), "initial_epoch": 1, "validation_data": (X, Y)},
}


def test_steps_from_a_generator_are_counted():
    flow = fitted(halving_model(), seven_batches(), None, kg.GradientFlow(every=2), epochs=3)
    assert (flow.steps_done, flow.steps.tolist()) == (21, list(range(0, 21, 2)))


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_the_count_of_steps_is_the_optimisers(steps_per_execution):
    model = halving_model(steps_per_execution=steps_per_execution)
    for name, source in SOURCES.items():
        before = int(model.optimizer.iterations)
        flow = fitted(model, y=None, flow=kg.GradientFlow(every=5), epochs=3, **source())
        taken = int(model.optimizer.iterations) - before
        assert (flow.steps_done, flow.steps.tolist()) == (taken, list(range(0, taken, 5))), name
        assert_halving(flow)


def descend(model, x, **tape_options):
    with tf.GradientTape(**tape_options) as tape:
        tape.watch([weight.value for weight in model.trainable_weights])
        loss = tf.reduce_mean(model(x))
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


@pytest.mark.parametrize("scaling", [False, True])
def test_a_step_that_never_scales_its_loss(scaling):
    optimizer = keras.optimizers.LossScaleOptimizer(SGD(0.0)) if scaling else None
    flow = fitted(with_step(descend, optimizer))
    assert flow.losses == [OUTPUT] * 2
    assert_halving(flow)
    assert_close(flow.grad_norm, np.full(2, np.hypot(KERNEL, RECURRENT)))


def test_a_tape_that_watches_only_what_it_is_told():
    assert_halving(fitted(with_step(lambda m, x: descend(m, x, watch_accessed_variables=False))))


def test_a_tape_lists_only_the_models_variables():
    def step(model, x):
        with tf.GradientTape() as tape:
            model(x)
        watched.extend(tape.watched_variables())
        descend(model, x)

    watched = []
    fitted(model := with_step(step))
    assert set(map(id, watched)) == {id(weight.value) for weight in model.weights}


class Gan(keras.Model):
    """One persistent tape, and two optimisers of which one scales its loss and the other clips."""

    def __init__(self):
        super().__init__()
        self.generator = sum_rnn(0.5, name="generator", return_sequences=True)
        self.critic = sum_rnn(0.0, name="critic")
        self.generator.build((None, 4, 1))
        self.critic.build((None, 4, 1))
        self.own = [keras.optimizers.LossScaleOptimizer(SGD(0.0), 64.0), SGD(0.0, clipvalue=1.0)]

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            score = tf.reduce_mean(self.critic(self.generator(data[0])))
            losses = [3 * self.own[0].scale_loss(score), -score]
        parts = (self.critic, self.generator)
        gradients = [tape.gradient(f, p.weights) for f, p in zip(losses, parts, strict=True)]
        for optimizer, gradient, part in zip(self.own, gradients, parts, strict=True):
            optimizer.apply_gradients(zip(gradient, part.weights, strict=True))
        return {"score": score}


@each_mode
def test_a_gan_with_optimisers_of_its_own(mode):
    (model := Gan()).compile(**mode)
    flow = fitted(model)
    expected = [3 * OUTPUT, 3 * 1.75, KERNEL, RECURRENT]
    paths = [weight.path for weight in (*model.critic.weights, *model.generator.weights)]
    assert_close([flow.weight_norms[path][0] for path in paths], expected)
    assert_close(flow.grad_norm, np.full(2, np.linalg.norm(expected)))
    assert_halving(flow, layer="generator")
    assert_close(flow.norms["critic"]["h"][0], np.array([0, 0, 0, 3.0]))
    assert flow.clipped.all() and flow.losses == [3 * OUTPUT] * 2


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_gradient_by_the_input_is_not_the_flow(run_eagerly):
    def adversarial(model, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            attack = 100 * tf.reduce_sum(model(x))
        descend(model, x + 0 * tape.gradient(attack, x))

    flow = fitted(with_step(adversarial, run_eagerly=run_eagerly))
    assert list(flow.norms) == ["rnn"] and flow.losses == [OUTPUT] * 2
    assert_halving(flow)


def test_a_gradient_penalty_trains_as_it_does_unwatched():
    def penalised(model, x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.reduce_mean(model(x))
            loss = score + tf.reduce_sum(inner.gradient(score, x) ** 2)
        model.optimizer.apply(outer.gradient(loss, model.weights), model.weights)

    layers = [kg.GRU(2, name="rnn", engine=engine) for engine in ("auto", "auto", "portable")]
    plain, fused, portable = (with_step(penalised, SGD(0.1), randomise_built(n)) for n in layers)
    plain.fit(X[:4], Y[:4], batch_size=2, verbose=0)
    with pytest.warns(match="second-order"):
        assert not fitted(fused).norms  # rather than the part that passes the kernel
    assert np.isfinite(fitted(portable).norms["rnn"]["h"]).all()
    assert_close([fused.get_weights(), portable.get_weights()], [plain.get_weights()] * 2)


def randomise_built(layer):
    layer.build((None, 4, 1))
    return randomise(layer)


@each_mode
def test_clipping_is_that_of_the_accumulated_mean(mode):
    """The gradients are 3.3 times the weights: 0.17 after cancelling, and then 3.3."""
    model = halving_model(SGD(0.0, gradient_accumulation_steps=2, global_clipnorm=1.0), **mode)
    flow = fitted(model, X[:4], Y[:4], batch_size=1, sample_weight=np.array([1, -0.9, 1, 1]))
    assert flow.clipped.tolist() == [False, False, False, True]


@pytest.mark.parametrize("wrapper", ["none", "loss scale", "several"])
@pytest.mark.parametrize(
    ("limit", "size"), [("global_clipnorm", 3.33), ("clipnorm", 2.75), ("clipvalue", 2.75)]
)
def test_every_kind_of_clipping(limit, size, wrapper):
    optimizer = inner = SGD(0.0, **{limit: size})
    if wrapper == "several":
        optimizer = keras.optimizers.MultiOptimizer(lambda _: inner)
    if wrapper != "none":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    weights = np.array([0.98, 0.98, 1.02, 1.02])
    flow = fitted(halving_model(optimizer), sample_weight=weights)
    assert flow.clipped.tolist() == [False, True]
    assert_close(flow.grad_norm, weights[::2] * np.hypot(KERNEL, RECURRENT))


def test_class_weights_dict_inputs_and_outputs_without_a_loss():
    inputs = {"a": keras.Input((4, 1), name="a"), "b": keras.Input((1,), name="b")}
    state = sum_rnn(0.5, name="rnn")(inputs["a"])
    x = {"a": X[:4], "b": Y[:4]}
    (model := keras.Model(inputs, state + inputs["b"])).compile(SGD(0.0), "mae")
    assert_halving(fitted(model, x, class_weight={0: 3.0}), 3)
    model = keras.Model(inputs, [state, inputs["b"] * 2])
    model.compile(SGD(0.0), [keras.losses.MeanAbsoluteError(reduction="sum"), None])
    assert_halving(fitted(model, x, [Y[:4], Y[:4]]))
    model.compile(SGD(0.0), ["mae", keras.losses.MeanAbsoluteError(reduction="sum")])
    assert_halving(fitted(model, x, [Y[:4], Y[:4]]))


def test_ragged_inputs():
    class Ragged(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = sum_rnn(0.5, name="rnn")

        def call(self, x):
            return self.rnn(x.to_tensor()[..., None], mask=tf.sequence_mask(x.row_lengths()))

    (model := Ragged()).compile(SGD(0.0), identity)
    data = tf.data.Dataset.from_tensors((tf.ragged.constant([[1.0, 1, 1], [1, 1]]), Y[:2]))
    assert_close(fitted(model, data, None).norms["rnn"]["h"], np.array([[0.375, 0.75, 1]]))


def test_a_callback_that_compiles_the_model_again():
    def freeze(epoch, _):
        if epoch == 1:
            model.layers[0].cell.kernel.trainable = False
            model.compile(SGD(0.01), identity)
            model.make_train_function()

    model = halving_model()
    flow = fitted(model, epochs=2, callbacks=[keras.callbacks.LambdaCallback(freeze)])
    assert int(model.optimizer.iterations) == 2 and flow.steps_done == 4
    kernel, recurrent = model.get_weights()
    assert kernel == 1 and recurrent < 0.5


def test_another_model_starts_afresh_and_the_same_goes_on():
    flow = fitted(halving_model(), flow=kg.GradientFlow(max_bytes=3000), epochs=4)
    assert fitted(model := halving_model(), flow=flow).steps.tolist() == [0, 1]
    flow.max_bytes = 1 << 20
    assert fitted(model, flow=flow).steps.tolist() == [0, 1, 2, 3]
    flow.steps_done = 3  # as when a model is loaded from a checkpoint
    assert fitted(halving_model(), flow=flow).steps.tolist() == [0, 1, 2, 3, 4]


def test_a_fit_that_fails_before_a_step_leaves_nothing_to_the_next():
    model, flow = halving_model(), kg.GradientFlow()
    failing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda n, logs: 1 / (1 - n))
    for next_callbacks in ([], [kg.GradientFlow()]):
        with pytest.raises(ZeroDivisionError):
            fitted(model, flow=flow, callbacks=[failing])
        steps = flow.steps_done
        model.fit(X, Y, verbose=0, callbacks=next_callbacks)
        assert flow.steps_done == steps
    assert fitted(model, flow=flow).steps.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("failing", ["backends.tensorflow.Backward", "probed_step._totals"])
def test_probes_that_fail_cost_no_step(failing, run_eagerly, monkeypatch):
    def fail(*_):
        raise KeyError("a bug")

    def model():
        keras.utils.set_random_seed(0)
        made = keras.Sequential([keras.Input((4, 1)), kg.GRU(1)])
        made.compile(SGD(0.1), "mse", run_eagerly=run_eagerly)
        return made

    monkeypatch.setattr(f"keras_gates.hooks.{failing}", fail)
    (plain := model()).fit(X[:4], Y[:4], batch_size=2, verbose=0)
    with pytest.warns(UserWarning, match="could not record flow.*a bug") as warned:
        flow = fitted(watched := model())
    assert (len(warned), flow.steps_done, len(flow.steps)) == (1, 2, 0)
    assert_close(watched.get_weights(), plain.get_weights())


@pytest.mark.parametrize("at", [0, 1])
def test_an_error_of_the_model_itself_is_raised(at):
    def step(model, x):
        if int(model.optimizer.iterations) == at:
            raise ZeroDivisionError
        descend(model, x)

    with pytest.raises(ZeroDivisionError):
        fitted(with_step(step, run_eagerly=True))


def test_a_step_out_of_sight_is_named_and_trains():
    model = with_step(tf.function(descend, autograph=False), SGD(0.1))
    with pytest.warns(UserWarning, match="further `tf.function`"):
        flow = fitted(model)
    assert int(model.optimizer.iterations) == 2 and not flow.norms
    assert set(flow.missed) == {"flow", "the gradient's norm"}


@pytest.mark.parametrize("hidden_by", ["cond", "function", "eager function"])
def test_one_optimiser_out_of_sight_is_named_and_spoils_only_its_own_steps(hidden_by):
    other = SGD(0.0, gradient_accumulation_steps=3)  # no attribute of the model leads to it

    @tf.function(autograph=False)
    def every_other(gradient):
        def apply():
            other.apply([gradient], model.weights[1:])
            return True

        return tf.cond(model.optimizer.iterations % 2 == 0, apply, lambda: False)

    def step(model, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        first, second = tape.gradient(loss, model.weights)
        model.optimizer.apply([first], model.weights[:1])
        (every_other.python_function if hidden_by == "cond" else every_other)(second)

    model = with_step(step, run_eagerly=hidden_by == "eager function")
    other.build(model.weights[1:])
    every_other.get_concrete_function(tf.zeros((1, 1)))  # so `fit` runs none of its Python
    with pytest.warns(UserWarning, match='optimiser of ".*recurrent_kernel" ran inside'):
        flow = fitted(model, X[:8], Y[:8])
    np.testing.assert_allclose(flow.grad_norm, [KERNEL, np.nan] * 2)
    assert_halving(flow)


def test_tapes_and_optimisers_are_left_as_they_were_and_other_threads_unseen():
    classes = (tf.GradientTape, keras.Optimizer, keras.optimizers.LossScaleOptimizer)
    before, other = [dict(vars(kind)) for kind in classes], halving_model()

    def step(model, x):
        (thread := threading.Thread(target=descend, args=(other, x * 5))).start()
        thread.join()
        descend(model, x)

    model = with_step(step, SGD(0.0, clipnorm=1.0), run_eagerly=True)
    flow = fitted(model)
    assert flow.losses == [OUTPUT] * 2 and len(flow.weight_norms) == 2
    assert [dict(vars(kind)) for kind in classes] == before
    assert "_clip_gradients" not in vars(model.optimizer)


def test_the_record_can_be_pickled():
    model = keras.Sequential([keras.Input((4, 1)), kg.GRU(1, name="rnn")])
    model.compile("sgd", "mse")
    flow = fitted(model, normal(4, 4, 1), flow=kg.GradientFlow())
    np.testing.assert_equal(pickle.loads(pickle.dumps(flow)).norms, flow.norms)


def test_two_devices_give_the_record_and_weights_of_one():
    run_python("""
        import keras, numpy as np, tensorflow as tf, keras_gates as kg
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        x = np.random.default_rng(0).normal(size=(20, 6, 3)).astype("float32")

        class Own(keras.Model):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = self.compute_loss(*data, self(data[0]))
                    loss = self.own.scale_loss(loss)
                self.own.apply(tape.gradient(loss, self.weights), self.weights)
                return {"loss": loss}

        found = []
        # Keras itself fails with several steps per execution on several devices.
        for name, steps_per_execution in (("none", 2), ("mirrored", 1)):
            keras.utils.set_random_seed(0)
            with kg.strategy(name).scope():
                model = Own(inputs := keras.Input((6, 3)), kg.GRU(3, name="gru")(inputs))
                model.compile(None, "mse", steps_per_execution=steps_per_execution)
                inner = keras.optimizers.SGD(0.1, global_clipnorm=0.01)
                several = keras.optimizers.MultiOptimizer(lambda _: inner)
                model.own = keras.optimizers.LossScaleOptimizer(several)
                model.own.build(model.weights)
            flow = kg.GradientFlow(every=6)
            kg.distributed(model).fit(x, x[:, 0], 4, 2, 0, [flow], shuffle=False)
            assert (flow.steps_done, flow.clipped.tolist()) == (10, [True, True])
            found.append([*model.get_weights(), flow.norms["gru"]["h"], flow.grad_norm])
        for one, two in zip(*found):
            np.testing.assert_allclose(two, one, rtol=1e-4, atol=1e-6)
    """)
