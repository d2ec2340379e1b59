"""The kernels inside TensorFlow's graphs and inside XLA, with no Python in between."""

import concurrent.futures
import os
import signal
import sys
import threading

import keras
import numpy as np
import pytest
import rich_cells
import tensorflow as tf
from support import assert_close, each_cell, normal, randomise, twins

import keras_gates as kg
from keras_gates.compiler.cpu.runtime import entry, memory, threads
from keras_gates.engines.bindings import tensorflow_calls

X = normal(5, 4, 3)
with_and_without_xla = pytest.mark.parametrize("jit_compile", [False, True], ids=["op", "xla"])


def gradients(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
        loss = tf.reduce_sum(tf.sin(y))
    return y, tape.gradient(loss, [x, *(weight.value for weight in layer.trainable_weights)])


def step_of(layer, jit_compile, prepare=lambda x: x):
    """A graph that knows neither the batch size nor the length."""
    spec = tf.TensorSpec((None, None, 3), layer.dtype)
    return tf.function(
        lambda x: gradients(layer, prepare(x)), [spec], autograph=False, jit_compile=jit_compile
    )


@each_cell
def test_xla_fits_and_predicts_with_a_partial_last_batch(cell):
    layers, found = twins(cell, X.shape, 3, engine="auto"), []
    for layer in layers:
        layer.supports_masking = True
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), layer])
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=layer is layers[0])
        x = X * (np.arange(4)[:, None] < np.array([4, 2, 3, 1, 4])[:, None, None])
        model.fit(x, X[:, 0], batch_size=3, shuffle=False, verbose=0)
        found.append([model.predict(x, batch_size=3, verbose=0), model.get_weights()])
    assert_close(*found)
    assert layers[0].last_engine.name == "fused"


@with_and_without_xla
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_callers_with_many_shapes(jit_compile, dtype):
    ours, stock = twins("LSTM", X.shape, 48, dtype=dtype, return_sequences=True)
    batches = [tf.constant(normal(*s, 3, dtype=dtype)) for s in [(80, 30), (1, 1), (0, 2), (33, 7)]]
    step, expected = step_of(ours, jit_compile), [gradients(stock, x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(step, [x for x in batches for _ in range(8)]))
    assert_close(found, [results for results in expected for _ in range(8)])


@pytest.mark.parametrize("kind", [rich_cells.DeltaNet, rich_cells.LayerNormLSTM])
def test_xla_sizes_the_residuals_of_a_whole_step(kind):
    """A matrix state is kept once a segment, and the graph has to work out how many there are."""
    ours, stock = kg.RNN(kind(32), engine="fused"), keras.layers.RNN(kind(32))
    ours.build(X.shape), stock.build(X.shape)
    randomise(ours, 0.2), randomise(stock, 0.2)
    step = step_of(ours, jit_compile=True)
    for shape in [(3, 17), (2, 1)]:
        x = tf.constant(normal(*shape, 3))
        assert_close(step(x), gradients(stock, x), 1e-4)


def test_more_shapes_than_the_table_of_plans_holds():
    layer, stock = twins("SimpleRNN", X.shape, 2)
    x, step = normal(entry._PLANS, 2, 3), step_of(layer, False)
    expected = stock(x)
    for rows in (*range(1, len(x)), 1):  # each has a forward and a backward plan
        assert_close(step(x[:rows])[0], expected[:rows])


@with_and_without_xla
def test_a_call_that_has_been_planned_runs_no_python(jit_compile, monkeypatch):
    layer, _ = twins("GRU", X.shape)
    step = step_of(layer, jit_compile)
    expected = step(X)
    monkeypatch.setattr(entry, "planned", None)
    monkeypatch.setattr(tensorflow_calls, "run", None)
    assert_close(step(X), expected, 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not callable"):
        step(X[:2])


def test_ctrl_c_while_xla_waits_for_a_plan_is_not_lost(monkeypatch):
    (layer, stock), planned = twins("GRU", X.shape, 6), entry.planned

    def interrupt_once(*_):
        monkeypatch.setattr(entry, "planned", planned)
        signal.raise_signal(signal.SIGINT)

    call = tf.function(lambda x: layer(x, training=True), autograph=False, jit_compile=True)
    monkeypatch.setattr(entry, "planned", interrupt_once)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    with pytest.raises(KeyboardInterrupt):
        call(X)
    signal.signal(signal.SIGINT, handler)
    assert_close(call(X), stock(X))


@with_and_without_xla
def test_only_the_passes_that_run_are_planned(jit_compile, monkeypatch):
    """A graph also holds a backward pass for the gradients that no tape has asked for yet."""
    (layer, _), routines, planned = twins("LSTM", X.shape, 11), set(), entry.planned
    monkeypatch.setattr(entry, "planned", lambda r, shapes: routines.add(r) or planned(r, shapes))
    step_of(layer, jit_compile)(X)
    assert len(routines) == 2


@with_and_without_xla
def test_a_key_of_another_process_is_an_error(jit_compile, monkeypatch):
    layer, stock = twins("GRU", X.shape, 7)
    step = step_of(layer, jit_compile).get_concrete_function()
    with monkeypatch.context() as patch:
        patch.setattr(entry, "_routines", {})
        with pytest.raises(tf.errors.InvalidArgumentError, match="made by another process"):
            step(X[: 1 + jit_compile])
    assert_close(step(X[: 1 + jit_compile])[0], stock(X[: 1 + jit_compile]))


@pytest.mark.parametrize(
    ("prepare", "engine"),
    [
        (lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0), "portable"),
        (lambda x: x[:, : tf.random.uniform((), 2, 3, "int32")], "portable"),
        (lambda x: x[:, : tf.shape(x)[1] - 1], "fused"),
    ],
)
def test_xla_with_shapes_that_the_graph_computes(prepare, engine):
    ours, stock = twins("GRU", X.shape, engine="auto")
    call = tf.function(
        lambda x: ours(prepare(x), training=True),
        [tf.TensorSpec((None, None, 3))],
        autograph=False,
        jit_compile=True,
    )
    assert_close(call(X), stock(prepare(tf.constant(X))))
    assert ours.last_engine.name == engine


def test_graphs_on_windows_call_through_python(monkeypatch):
    monkeypatch.setattr(tensorflow_calls, "IS_NATIVE", False)
    ours, stock = twins("GRU", X.shape, engine="auto")
    for jit_compile, engine in {False: "fused", True: "portable"}.items():
        assert_close(step_of(ours, jit_compile)(X), gradients(stock, tf.constant(X)))
        assert ours.last_engine.name == engine


@pytest.mark.skipif(sys.platform != "linux" or threads.allowance() < 2, reason="needs two cores")
def test_a_worker_keeps_off_its_callers_core():
    layer, _ = twins("LSTM", X.shape, 64)
    layer(normal(64, 100, 3))
    first = next(thread for thread in threading.enumerate() if thread.name == "keras-gates")
    assert len(os.sched_getaffinity(0) - os.sched_getaffinity(first.native_id)) == 1


def test_a_block_is_recycled_but_never_shared():
    kept, size = memory.empty((3 << 20,), "uint8"), (3 << 20,)
    view, address = kept[5:], kept.ctypes.data
    del kept
    held = [memory.empty(size, "uint8") for _ in range(40)]
    assert len({address, *(array.ctypes.data for array in held)}) == 41
    del view
    assert memory.empty(size, "uint8").ctypes.data == address
    with pytest.raises(MemoryError):
        memory.empty((1 << 55,), "uint8")
