"""Cases that users of stock Keras have reported, each with its right value."""

import inspect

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
    outputs_and_gradients,
    randomise,
    run_python,
    sequence,
    sum_rnn,
    twins,
)

import keras_gates as kg

X = sequence(1, 2, 4, 8)


def values(tensor):
    return np.ravel(tensor).tolist()


@each_engine
def test_a_stack_sees_the_mask(engine):
    layers = [sum_rnn(engine=engine, return_sequences=True), sum_rnn(engine=engine)]
    model = keras.Sequential([keras.Input((4, 1)), keras.layers.Masking(), *layers])
    assert values(model.predict(sequence(1, 2, 0, 0), verbose=0)) == [4]


@each_engine
def test_padding_counts_in_no_loss_or_metric(engine):
    layer = sum_rnn(engine=engine, return_sequences=True)
    model = keras.Sequential([keras.Input((4, 1)), keras.layers.Masking(), layer])
    model.compile(loss="mse", weighted_metrics=["mae"], metrics=["mse"])
    assert model.evaluate(sequence(1, 2, 0, 0), sequence(1, 3, 0, 0), verbose=0) == [0, 0, 0]


@each_cell
@each_engine
@pytest.mark.parametrize("kind", ["plain", "backwards", "both"])
@pytest.mark.parametrize("padding", [(0, 3), (3, 0)])
def test_padding_never_changes_a_stack(cell, engine, kind, padding):
    first = getattr(kg, cell)(
        4, return_sequences=True, go_backwards=kind == "backwards", engine=engine
    )
    layers = [kg.Bidirectional(first) if kind == "both" else first, kg.LSTM(3, engine=engine)]
    model = randomise(keras.Sequential([keras.Input((None, 2)), keras.layers.Masking(), *layers]))
    x = normal(2, 5, 2)
    assert_close(model(np.pad(x, [(0, 0), padding, (0, 0)])), model(x))


@each_cell
@each_engine
@pytest.mark.parametrize("both", [False, True])
def test_the_mask_is_kept_beside_an_initial_state(cell, engine, both):
    layer = getattr(kg, cell)(3, engine=engine)
    inputs, state = keras.Input((None, 2)), keras.Input((3,))
    parts = [state] * len(layer.state_size) * (1 + both)
    layer = kg.Bidirectional(layer) if both else layer
    model = keras.Model([inputs, state], layer(keras.layers.Masking()(inputs), initial_state=parts))
    x, h = normal(2, 5, 2), normal(2, 3)
    assert_close(model([np.pad(x, [(0, 0), (0, 3), (0, 0)]), h]), model([x, h]))


@each_engine
def test_going_backwards_reverses_the_mask_too(engine):
    layer = sum_rnn(engine=engine, go_backwards=True, return_sequences=True)
    assert values(layer(X, mask=flags("1100"))) == [0, 0, 2, 3]
    assert values(layer.compute_mask(X, flags("1100"))) == values(flags("0011"))


@each_engine
@pytest.mark.parametrize(
    ("mask", "h0", "outputs", "state"),
    [
        ("1100", 0, [1, 3, 3, 3], 3),
        ("0011", 0, [0, 0, 4, 12], 12),
        ("1001", 0, [1, 1, 1, 9], 9),
        ("0000", 5, [0, 0, 0, 0], 5),
        ("0011", 5, [0, 0, 9, 17], 17),
    ],
)
def test_masked_steps_hold_the_state_and_repeat_the_output(engine, mask, h0, outputs, state):
    for sequences in (True, False):
        layer = sum_rnn(engine=engine, return_sequences=sequences, return_state=True)
        y, h = layer(X, initial_state=[np.full((1, 1), h0, "float32")], mask=flags(mask))
        assert (values(y), values(h)) == (outputs if sequences else outputs[-1:], [state])


@each_engine
def test_zero_output_for_a_masked_last_step(engine):
    assert values(sum_rnn(engine=engine, zero_output_for_mask=True)(X, mask=flags("1110"))) == [0]


@each_engine
def test_bidirectional_under_a_mask(engine):
    layer = kg.Bidirectional(sum_rnn(return_sequences=True), engine=engine)
    assert layer(X, mask=flags("1100"))[0].numpy().tolist() == [[1, 3], [3, 2], [0, 0], [0, 0]]


@each_cell
@each_engine
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_in_the_padding_reaches_nothing(cell, engine, value):
    x, mask = normal(2, 4, 3), flags("1100", "0101")
    layer, _ = twins(cell, x.shape, engine=engine, return_sequences=True)
    spoiled = np.where(mask[..., None], x, np.float32(value))
    assert_close(*(outputs_and_gradients(layer, given, mask=mask) for given in (spoiled, x)), 0)


@each_cell
@each_engine
@pytest.mark.parametrize("both", [False, True])
def test_wrong_arguments_are_named(cell, engine, both):
    layer, x = getattr(kg, cell)(3, engine=engine), normal(2, 4, 2)
    parts = len(layer.state_size) * (1 + both)
    layer = kg.Bidirectional(layer) if both else layer
    with pytest.raises(ValueError, match=r"\(2, 4\).*\(2, 5\)"):
        layer(x, mask=np.ones((2, 5), bool))
    for states in ([normal(2, 4)] * parts, [normal(2, 3)] * (parts + 1), [normal(5, 3)] * parts):
        with pytest.raises(ValueError, match="initial_state"):
            layer(x, initial_state=states)
    with pytest.raises(ValueError, match="at least one time step"):
        layer(normal(2, 0, 2))
    with pytest.raises(ValueError, match=r"built for .* 2\).*\(2, 4, 6\)"):
        layer(normal(2, 4, 6))


@each_engine
def test_one_initial_state_serves_the_whole_batch(engine):
    layer = sum_rnn(engine=engine)
    assert values(
        layer(np.concatenate([X, 2 * X]), initial_state=[np.ones((1, 1), "float32")])
    ) == [16, 31]


@each_engine
def test_reset_every_stateful_layer(engine):
    inner = keras.Sequential([kg.Bidirectional(sum_rnn(stateful=True, engine=engine))])
    first = sum_rnn(library=keras.layers, stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input(batch_shape=(1, 4, 1)), first, inner])
    fresh = values(model(X))
    assert values(model(X)) != fresh
    kg.reset_states(model)
    assert values(model(X)) == fresh


@each_engine
def test_the_activity_regularizer_is_applied_and_saved(engine):
    layer = sum_rnn(engine=engine, activity_regularizer=keras.regularizers.L1(2.0))
    for each in (layer, kg.SimpleRNN.from_config(layer.get_config())):
        each(X)
        assert values(each.losses) == [30]


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@each_engine
def test_implementation_one_with_dropout(cell, engine):
    x = normal(3, 4, 5)
    ours, stock = twins(
        cell, x.shape, engine=engine, implementation=1, dropout=0.4, seed=0, use_cudnn=False
    )
    assert_close(*(outputs_and_gradients(layer, x, training=True) for layer in (ours, stock)))


@each_cell
@each_engine
def test_an_exception_leaves_no_stale_dropout_mask(cell, engine, monkeypatch):
    layer = getattr(kg, cell)(3, dropout=0.5, recurrent_dropout=0.5, engine=engine)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("keras_gates.engines.dispatch._run_layer", lambda *_: 1 / 0)
        layer(normal(2, 4, 2), training=True)
    assert layer(normal(5, 4, 2), training=True).shape == (5, 3)


@each_cell
@each_engine
def test_stateful_bidirectional_with_states_and_a_mask(cell, engine):
    inputs = keras.Input(batch_shape=(2, 4, 3))
    inner = getattr(kg, cell)(
        3, stateful=True, return_state=True, return_sequences=True, engine=engine
    )
    model = keras.Model(inputs, kg.Bidirectional(inner)(keras.layers.Masking()(inputs)))
    y, *states = model(normal(2, 4, 3))
    assert len(states) == 2 * len(inner.state_size)
    assert_close(y[:, -1, :3], states[0])


@each_cell
@each_engine
def test_an_empty_batch(cell, engine):
    layer, _ = twins(cell, (None, 4, 3), engine=engine)
    y, dx, *weights = outputs_and_gradients(layer, normal(0, 4, 3))
    assert (y.shape, dx.shape) == ((0, 5), (0, 4, 3))
    assert not any(np.any(gradient) for gradient in weights)


@each_cell
@each_engine
def test_unknown_batch_and_time_need_one_trace(cell, engine):
    ours, stock = twins(cell, (None, None, 3), engine=engine, return_sequences=True)
    call = tf.function(
        lambda x: ours(x, training=True), input_signature=[tf.TensorSpec((None, None, 3))]
    )
    for shape in ((2, 4, 3), (5, 9, 3)):
        assert_close(call(normal(*shape)), stock(normal(*shape)))
    assert call.experimental_get_tracing_count() == 1


@each_cell
def test_arguments_are_the_stock_ones_in_order(cell):
    ours, stock = (list(inspect.signature(getattr(m, cell)).parameters) for m in (kg, keras.layers))
    stock = list(inspect.signature(getattr(keras.layers, cell).__init__).parameters)[1:]
    assert ours == [*stock[:-1], "engine", "kwargs"]
    assert getattr(kg, cell)(3, "relu").cell.activation is keras.activations.relu


def test_ctc_works_once_the_mask_is_dropped():
    layers = [
        keras.layers.Masking(),
        kg.LSTM(4, return_sequences=True),
        keras.layers.Dense(5),
        kg.DropMask(),
    ]
    model = keras.Sequential([keras.Input((8, 2)), *layers])
    model.compile("sgd", keras.losses.CTC())
    losses = model.fit(normal(4, 8, 2), np.full((4, 2), [1, 2]), epochs=3, verbose=0).history[
        "loss"
    ]
    assert losses[-1] < losses[0]


def test_mirrored_strategy_gives_the_weights_and_norms_of_one_device():
    run_python("""
        import keras, numpy as np, tensorflow as tf, keras_gates as kg
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        x = np.random.default_rng(0).normal(size=(16, 6, 3)).astype("float32")
        found = []
        mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for strategy in (tf.distribute.get_strategy(), mirrored):
            keras.utils.set_random_seed(0)
            with strategy.scope():
                layer = kg.LSTM(3, engine="fused", name="lstm")
                model = keras.Sequential([keras.Input((6, 3)), layer])
                model.compile("sgd", "mse")
            flow = kg.GradientFlow()
            model.fit(x, x[:, 0], batch_size=8, shuffle=False, verbose=0, callbacks=[flow])
            model.fit(x, x[:, 0], batch_size=8, shuffle=False, verbose=0)
            found.append([*model.get_weights(), flow.norms["lstm"]["c"], flow.grad_norm])
        for one, two in zip(*found):
            np.testing.assert_allclose(two, one, rtol=1e-4, atol=1e-6)
    """)
