"""Small models and comparisons that many tests share."""

import subprocess
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_gates as kg

STANDARD = ("SimpleRNN", "LSTM", "GRU")
ENGINES = ("fused", "portable")

each_cell = pytest.mark.parametrize("cell", STANDARD)
each_engine = pytest.mark.parametrize("engine", ENGINES)


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def randomise(layer, scale=0.4, seed=1):
    """Random weights, since constant ones can't reveal swapped gates."""
    rng = np.random.default_rng(seed)
    for weight in layer.trainable_weights:
        weight.assign(scale * rng.normal(size=weight.shape))
    return layer


def twins(cell, shape, units=5, engine="fused", **options):
    """Our layer and the stock one, with the same random weights."""
    ours = getattr(kg, cell)(units, engine=engine, **options)
    stock = getattr(keras.layers, cell)(units, **options)
    for layer in (ours, stock):
        layer.build(shape)
        randomise(layer, scale=min(0.4, units**-0.5))
    return ours, stock


def sum_rnn(weight=1.0, library=kg, **options):
    """h = x + weight·h."""
    return library.SimpleRNN(
        1,
        activation=None,
        use_bias=False,
        kernel_initializer="ones",
        recurrent_initializer=keras.initializers.Constant(weight),
        **options,
    )


def sequence(*values):
    return np.array(values, "float32").reshape(1, -1, 1)


def flags(*patterns):
    return np.array([[step == "1" for step in pattern] for pattern in patterns])


def score(outputs):
    """A scalar in which every output has a weight of its own."""
    flat = keras.tree.flatten(outputs)
    weights = (normal(*y.shape, seed=n, dtype=y.dtype.as_numpy_dtype) for n, y in enumerate(flat))
    return tf.add_n([tf.reduce_sum(y * w) for y, w in zip(flat, weights, strict=True)])


def outputs_and_gradients(layer, x, initial_state=None, **options):
    x = tf.constant(x)
    states = [tf.constant(state) for state in initial_state or []]
    if states:
        options["initial_state"] = states
    with tf.GradientTape() as tape:
        tape.watch([x, states])
        outputs = layer(x, **options)
        total = score(outputs)
    sources = [x, *states, *(weight.value for weight in layer.trainable_weights)]
    gradients = tape.gradient(total, sources, unconnected_gradients="zero")
    return [*keras.tree.flatten(outputs), *gradients]


def assert_close(found, expected, tolerance=2e-5):
    """Each array, to within `tolerance` of its largest entry, or of 1 if that is smaller."""
    for a, b in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        a, b = (np.asarray(tf.convert_to_tensor(v)).astype(float) for v in (a, b))
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max(initial=0)))


def run_python(code, **options):
    """Standard output of `code`, run in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
