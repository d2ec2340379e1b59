"""Each private name of Keras and TensorFlow still does what the package assumes."""

import gc
import inspect
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_gates as kg
from keras_gates.framework import fitting, private
from keras_gates.framework.patching import overridden

X = tf.ones((2, 3, 1))


def test_scan():
    last, outputs, (state,) = private.scan(
        lambda x, s: (x + s[0], [x + s[0]]), X, [tf.zeros((2, 1))]
    )
    assert outputs[0, :, 0].numpy().tolist() == [1, 2, 3] and last[0] == state[0] == 3


def test_attached_mask():
    assert private.attached_mask(X) is None
    assert private.attached_mask(keras.layers.Masking()(X)).shape == (2, 3)


def test_sublayers_and_training_argument():
    layer = keras.layers.Bidirectional(keras.layers.GRU(1))
    assert set(private.sublayers(layer)) == {layer.forward_layer, layer.backward_layer}
    assert layer.forward_layer.cell in private.sublayers(layer, recursive=True)
    assert private.takes_training(layer) and not private.takes_training(keras.layers.ReLU())


def test_dropout_masks_last_until_they_are_cleared():
    layer = keras.layers.SimpleRNN(1, dropout=0.5)
    assert isinstance(layer.cell, private.DropoutRNNCell)
    mask = layer.cell.get_dropout_mask(X)
    assert layer.cell.get_dropout_mask(X) is mask
    private.clear_dropout_masks(layer)
    assert layer.cell.get_dropout_mask(X) is not mask


def test_has_cudnn(monkeypatch):
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    kinds = keras.layers
    assert private.has_cudnn(kinds.LSTM(1)) and private.has_cudnn(kinds.GRU(1))
    others = (
        kinds.SimpleRNN(1),
        kinds.LSTM(1, "relu"),
        kinds.GRU(1, reset_after=False),
        kinds.GRU(1, use_cudnn=False),
    )
    assert not any(map(private.has_cudnn, others))


def test_optimized_variables():
    optimizer, variable = keras.optimizers.SGD(), keras.Variable(1.0)
    optimizer.build([variable])
    assert private.optimized_variables(optimizer)[0] is variable


def test_computing_in_another_dtype():
    model = keras.Sequential(
        [keras.Input((1,)), dense := keras.layers.Dense(1, kernel_initializer="ones")]
    )
    with private.computing_in(model, "float64"):
        assert model(np.array([[1e-200]]))[0, 0] == 1e-200
        with private.in_layer_scope(dense):
            assert dense.kernel.value.dtype == "float64"
    assert model(np.ones((1, 1))).dtype == dense.kernel.dtype == "float32"


def test_loss_arguments():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    assert private.loss_arguments(loss).items() >= {("from_logits", True), ("ignore_class", 0)}


def test_around_calls():
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    with private.around_calls(dense, lambda call, x: -call(x)):
        assert dense(np.ones((1, 2)))[0, 0] == -2
    assert dense(np.ones((1, 2)))[0, 0] == 2


def test_taking_any_shape():
    model = keras.Model(x := keras.Input((3,)), 2 * x)
    with private.taking_any_shape(model):
        assert model(np.ones((1, 5))).shape == (1, 5)
    with pytest.raises(ValueError, match="expected shape"):
        model(np.ones((1, 5)))


def test_logits_behind():
    assert (
        private.logits_behind(keras.activations.softmax(X, axis=1)) is X
        and private.logits_behind(X) is None
    )


def test_called_for_unit_forget_bias():
    seen = []

    def initializer(shape, dtype=None):
        seen.append(private.called_for_unit_forget_bias())
        return tf.zeros(shape)

    for flag in (True, False):
        keras.layers.LSTMCell(1, bias_initializer=initializer, unit_forget_bias=flag).build((1, 1))
    assert seen == [True, True, False]


def test_called_for_dropout_masks():
    seen = []

    class Noting(keras.layers.SimpleRNNCell):
        def call(self, inputs, states, training=False):
            seen.append(private.called_for_dropout_masks())
            return super().call(inputs, states)

    keras.layers.RNN([Noting(1)], unroll=True)(tf.ones((1, 1, 1)))
    assert seen == [True, False]


def test_live_optimizers_and_their_counts():
    weight, inner = keras.Variable(1.0), keras.optimizers.SGD(gradient_accumulation_steps=2)
    outer = keras.optimizers.LossScaleOptimizer(inner)
    outer.apply([tf.constant(1.0)], [weight])
    assert {inner, outer} & set(fitting.live_optimizers()) == {inner}
    assert (fitting.count_of_applies(inner), int(inner.iterations)) == (1, 0)


def test_who_is_tracing(tmp_path):
    seen = []

    class Noting(keras.Layer):
        def call(self, x):
            seen.append((private.tracer(), private.tracing_for_xla()))
            return x

    model = keras.Sequential([keras.Input((3, 1)), Noting()])
    for action, expected in (
        (lambda: model.predict_on_batch(X), ("keras", False)),
        (lambda: model.export(tmp_path / "model", verbose=False), ("export", False)),
        (lambda: tf.function(model, jit_compile=True)(X), (None, True)),
    ):
        action()
        assert seen.pop() == expected


def test_on_tape():
    x = tf.ones(1)
    with tf.GradientTape() as tape:
        assert not private.on_tape([x])
        tape.watch(x)
        assert private.on_tape([x])


def test_apart_from_forward_mode():
    @tf.custom_gradient
    def tripled(g):
        def transposed(v):
            with private.apart_from_forward_mode(), tf.GradientTape() as tape:
                tape.watch(g)
                y = 3 * g * v
            return tape.gradient(y, g, unconnected_gradients="zero")

        return tf.stop_gradient(3 * g), transposed

    x = tf.ones(1)
    with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
        y = tf.custom_gradient(lambda x: (tf.stop_gradient(3 * x), tripled))(x)
    assert accumulator.jvp(y) == 3


def test_refused_arguments_are_offered_to_a_handler():
    class Marker:
        pass

    private.on_refused_arguments(
        lambda f, args, _: f.__name__ if Marker in map(type, args) else None
    )
    assert tf.nn.tanh(Marker()) == "tanh"
    with pytest.raises(ValueError, match="convert"):
        tf.nn.tanh(object())


def test_symbolic_calls_and_automatic_names_can_be_forgotten():
    layer, x = keras.layers.Identity(), keras.KerasTensor((None, 1), record_history=False)
    private.mark_as_input(x)
    with private.forgetting_symbolic_calls(layer), private.keeping_automatic_names():
        layer(x)
        assert layer._inbound_nodes
        name = keras.layers.Flatten().name
    assert not layer._inbound_nodes and keras.layers.Flatten().name == name


def test_variables_take_their_arithmetic_from_one_class():
    assert "__mul__" in vars(private.VARIABLE) and "assign" in vars(private.VARIABLE)
    assert keras.Variable.__mul__ is private.VARIABLE.__mul__
    assert keras.Variable.assign is private.VARIABLE.assign


def test_is_recording():
    assert not private.is_recording()
    for recorder in (tf.GradientTape(), tf.autodiff.ForwardAccumulator(X, X)):
        with recorder:
            assert private.is_recording()


def test_forbid_saving(tmp_path):
    module = tf.Module()
    module.call = tf.function(lambda: private.forbid_saving("a reason") or X, input_signature=[])
    with pytest.raises(ValueError, match="a reason"):
        tf.saved_model.save(module, str(tmp_path))


def test_joint_kernel_switches():
    layer = keras.layers.Bidirectional(keras.layers.GRU(1))
    layer.build(X.shape)
    switches = private.joint_kernel_switches(layer)
    assert [getattr(wrapper, switch)(None) for wrapper, switch in switches] == [False, True]


def test_storage_is_not_cast():
    layer = keras.layers.Dense(1, dtype="mixed_float16")
    layer.build((1, 1))
    with private.in_layer_scope(layer):
        assert isinstance(private.storage(layer.kernel), tf.Variable)


def test_skip_symbolic_build(monkeypatch):
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = keras.Sequential([keras.Input((3, 1)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    monkeypatch.setattr(type(model), "_symbolic_build", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, X, verbose=0)
    private.skip_symbolic_build(model)
    model.fit(X, X, verbose=0)


def test_skip_gradient_sum(monkeypatch):
    optimizer, variable = keras.optimizers.SGD(1.0), keras.Variable(1.0)
    monkeypatch.setattr(type(tf.distribute.get_replica_context()), "all_reduce", lambda *_: [5.0])
    optimizer.apply([tf.constant(1.0)], [variable])
    private.skip_gradient_sum(optimizer)
    optimizer.apply([tf.constant(1.0)], [variable])
    assert variable.numpy() == 1 - 5 - 1


def test_caches_in():
    first, second = (tf.data.Dataset.range(3).cache() for _ in range(2))
    assert private.caches_in(tf.data.Dataset.zip(first.batch(2), second).take(1)) == [first, second]


def test_a_patch_fails_if_its_target_is_gone(monkeypatch):
    layer = keras.layers.Bidirectional(keras.layers.GRU(1))
    monkeypatch.delattr(keras.layers.Bidirectional, "_can_attempt_fused_gru")
    for attempt in (
        lambda: private.skip_gradient_sum(layer),
        lambda: private.skip_symbolic_build(layer),
        lambda: kg.truncate_bptt(layer, 2),
        lambda: overridden(layer, "_can_attempt_fused_gru", None).__enter__(),
    ):
        with pytest.raises(AttributeError, match="no such member"):
            attempt()
    with overridden(layer, "last_engine", "a note"):
        assert layer.last_engine == "a note"
    assert not hasattr(layer, "last_engine")


@pytest.mark.parametrize("kind", ["SimpleRNNCell", "LSTMCell", "GRUCell"])
def test_we_know_every_method_that_a_stock_step_runs(kind):
    kind = getattr(keras.layers, kind)
    called = {name for name in kind.call.__code__.co_names if callable(getattr(kind, name, None))}
    assert called <= {*private.LSTM_STEP, "get_dropout_mask", "get_recurrent_dropout_mask"}
    assert all(hasattr(kind, name) for name in private.CALL_PATH)
    assert "_dispatch_call" in inspect.getsource(keras.Operation.__call__)


def test_training_and_mask_arguments():
    seen = []

    class Noting(keras.Layer):
        def call(self, x):
            seen.append(private.in_training_call())
            return x

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((3, 1)), layer := Noting()])
    model(X, training=True), model(X)
    assert seen == [True, False] and not private.in_training_call()
    assert private.takes_mask(keras.layers.GRU(1)) and not private.takes_mask(layer)


def test_initialising():
    seen = []

    def initializer(shape, dtype=None):
        seen.append(private.initialising())
        return tf.zeros(shape)

    keras.layers.Dense(1, bias_initializer=initializer, name="a").build((1, 1))
    with keras.StatelessScope():
        keras.layers.Dense(1, bias_initializer=initializer, name="b").build((1, 1))
    initializer((1,))
    assert seen[0].startswith("dense layer") and seen[1:] == ["b", None]


def test_time_distributed_takes_the_batch_size_for_an_unknown_length():
    seen = []

    class Noting(keras.layers.Identity):
        def call(self, x):
            seen.append(private.mapped_over_unknown_length())
            return x

    layer = keras.layers.TimeDistributed(Noting())
    layer(X)
    mapped = tf.function(lambda x: layer(x), input_signature=[tf.TensorSpec((2, None, 1))])
    assert mapped(X).shape == (2, 2, 1)  # once Keras mends this, our refusal can go
    assert seen == [False] * 3 + [True]


def test_a_scratch_graph_leaves_nothing_behind():
    weight = tf.Variable(1.0)
    with private.scratch_graph() as graph:
        tf.nn.silu(weight * 2)
        assert not private.has_side_effects(graph)
        tf.random.uniform(())
        assert private.has_side_effects(graph)
    graph = weakref.ref(graph)
    gc.collect()
    assert graph() is None


def test_an_op_without_a_wrapper_is_applied():
    graph = tf.function(lambda: private.apply_op("Neg", x=tf.ones(1)), autograph=False)
    assert graph() == -1


def test_stablehlo_is_called():
    module = """module { func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
        %y = stablehlo.negate %x : tensor<1xf32>
        return %y : tensor<1xf32> } }"""

    @tf.function(jit_compile=True, autograph=False)
    def graph():
        return private.call_stablehlo(module, [tf.ones(1)], [tf.float32])

    assert graph()[0] == -1


def test_called_from():
    assert private.called_from("keras.", "_pytest.") and not private.called_from("keras.")
