"""Threads, forks, interrupts, long runs and bad shapes."""

import concurrent.futures
import os
import signal
import threading

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from support import (
    assert_close,
    each_cell,
    each_engine,
    normal,
    outputs_and_gradients,
    run_python,
    twins,
)

import keras_gates as kg


def test_threads_predict_at_once_from_a_cold_start():
    """In a fresh process, so that they also race to compile."""
    run_python("""
        import concurrent.futures, keras, numpy as np, keras_gates as kg
        x = np.random.default_rng(0).normal(size=(8, 64, 40, 8)).astype("float32")
        layers = kg.LSTM(48), keras.layers.LSTM(48)
        ours, stock = (keras.Sequential([keras.Input((40, 8)), layer]) for layer in layers)
        ours.set_weights(stock.get_weights())
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(f, batch) for batch in x for f in (ours, ours.predict_on_batch)]
        for call, batch in zip(calls, x.repeat(2, axis=0)):
            np.testing.assert_allclose(call.result(), stock.predict_on_batch(batch), atol=1e-5)
        assert ours.layers[0].last_engine.name == "fused"
    """)


def test_threads_take_gradients_at_once():
    layer, _ = twins("GRU", (80, 40, 8), 48)
    batches = [normal(80, 40, 8, seed=n) for n in range(12)]
    expected = [outputs_and_gradients(layer, x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(
            list(pool.map(lambda x: outputs_and_gradients(layer, x), batches)), expected, 0
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_runs_and_a_read_only_home_is_enough(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder under a file
    output = run_python(
        """
        import os, signal, numpy as np, keras_gates as kg
        layer, x = kg.LSTM(64, engine="fused"), np.ones((32, 50, 4), "float32")
        expected = layer(x).numpy()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(not np.array_equal(layer(x), expected)))
        print(os.waitpid(child, 0)[1])
        """,
        env=os.environ | {"HOME": str(tmp_path / "file" / "home")},
    )
    assert output.strip() == "0"


@pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_ctrl_c_in_a_step_leaves_the_layer_usable(mode):
    x = normal(32, 400, 8)
    layer, _ = twins("LSTM", x.shape, 128)
    step = mode(lambda: outputs_and_gradients(layer, x, training=True))
    expected = step()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(10_000):
            step()
    assert_close(step(), expected, 0)


def test_memory_is_flat_over_ten_thousand_steps():
    """In a fresh process, whose resident memory no other test has a hand in."""
    growth = run_python("""
        import psutil, tensorflow as tf, keras_gates as kg
        layer, x = kg.LSTM(16, engine="fused"), tf.random.normal((8, 30, 4), seed=0)

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                y = layer(x, training=True)
            return tape.gradient(y, layer.trainable_weights)

        def resident_after(steps):
            for _ in range(steps):
                step()
            return psutil.Process().memory_info().rss

        warm = resident_after(1000)
        print(resident_after(10_000) - warm)
    """)
    assert int(growth) < 8 << 20  # one step's history is 90 kB


@each_cell
@each_engine
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_inf_are_passed_on_as_stock_does(cell, engine, value):
    x = normal(3, 5, 2)
    x[1, 2, 0] = value
    ours, stock = twins(cell, x.shape, engine=engine, return_sequences=True)
    np.testing.assert_allclose(ours(x), stock(x), atol=1e-5)
    assert np.isnan(ours(x)[1, 2:]).all() == np.isnan(value)


def test_the_same_seed_gives_the_same_weights_twice():
    def trained():
        keras.utils.set_random_seed(3)
        layer = kg.LSTM(40, dropout=0.2, recurrent_dropout=0.2, engine="fused")
        model = keras.Sequential([keras.Input((30, 4)), layer, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(normal(128, 30, 4), normal(128, 1), epochs=2, verbose=0)
        return model.get_weights()

    assert_close(trained(), trained(), 0)


def test_arrays_of_more_than_two_gigabytes():
    if psutil.virtual_memory().available < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    x = normal(1050, 1000, 1)
    layer = kg.MinGRU(512, return_sequences=True, engine="fused")
    y = np.asarray(layer(x))
    assert y.nbytes > 2**31
    assert_close(y[-2:], layer(x[-2:]), 0)


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": (2, 4, 7)},
        {"x": (2, 0, 3)},
        {"mask": (2, 5)},
        {"mask": (3, 4)},
        {"state": (2, 6)},
        {"state": (5, 4)},
    ],
)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_shapes_known_only_at_run_time_are_refused_before_the_kernel(wrong, jit_compile):
    layer = kg.GRU(4, engine="fused")
    layer.build((None, None, 3))
    specs = [
        tf.TensorSpec([None] * 3),
        tf.TensorSpec([None] * 2, "bool"),
        tf.TensorSpec([None] * 2),
    ]
    call = tf.function(
        lambda x, mask, h: layer(x, [h], mask=mask, training=True), specs, jit_compile=jit_compile
    )
    shapes = {"x": (2, 4, 3), "mask": (2, 4), "state": (2, 4)} | wrong
    refusal = "Received|Incompatible shapes" if jit_compile else "Received"  # XLA may see it first
    with pytest.raises(tf.errors.InvalidArgumentError, match=refusal):
        call(tf.ones(shapes["x"]), tf.ones(shapes["mask"], "bool"), tf.ones(shapes["state"]))


def test_threads_follow_the_allowance():
    code = """
        import os, tensorflow as tf
        from keras_gates.engines import bindings
        before = bindings.thread_count()
        os.sched_setaffinity(0, list(allowed := os.sched_getaffinity(0))[:1])
        pinned = bindings.thread_count()
        os.sched_setaffinity(0, allowed)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        print(before <= len(allowed), pinned, bindings.thread_count())
    """
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("no processor affinity")
    assert run_python(code).split() == ["True", "1", "1"]
