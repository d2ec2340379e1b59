"""Measurements other than a step's time, each taken inside a peer's process."""

import contextlib
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

from benchmarks import keras_peer
from benchmarks.cases import Case
from benchmarks.timing import elapsed, seconds


def matrix_rate() -> float:
    """Floating-point operations a second in a large float32 product: the best library's best."""
    import tensorflow as tf
    import torch

    a = np.ones((2048, 2048), "float32")
    b, c = tf.constant(a), torch.from_numpy(a)
    products = lambda: a @ a, lambda: b @ b, lambda: c @ c
    return 2 * 2048**3 / min(elapsed(product) for product in products for _ in range(8))


def gradients(case: Case) -> float:
    """The model's forward and backward passes in a `tf.function`, without `fit` or an optimiser."""
    import tensorflow as tf

    model, (x, y) = keras_peer.build(case, "ours"), map(tf.constant, case.data())

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    return seconds(lambda: step(x, y))


def keras_alone(interface: str) -> float:
    """What a batch costs on TensorFlow before any recurrent layer has run."""
    case = Case("LSTM", 8, 20, 4, 16, sequences=True)
    model = keras.Sequential([keras.Input((20, 4)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return getattr(keras_peer, f"time_{interface}")(model, case)


def fit_with_hooks(case: Case, peer: str) -> tuple[float, float]:
    """A step without and with `GradientFlow`, in turns so that drift hits both alike."""
    import keras_gates as kg

    model = keras_peer.build(case, peer)
    turns = [
        (keras_peer.time_fit(model, case), keras_peer.time_fit(model, case, (kg.GradientFlow(),)))
        for _ in range(3)
    ]
    return tuple(np.median(turns, axis=0))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def peak_memory(case: Case, peer: str, method: str) -> tuple[int, int]:
    """The process's peak, and how much of that came after a batch of two steps had run."""
    return _peak_memory(keras_peer.build(case, peer, any_length=True), case, method)


def _peak_memory(model: keras.Model, case: Case, method: str) -> tuple[int, int]:
    x, y = case.data()
    arguments = {"train_on_batch": [y], "predict_on_batch": []}[method]
    for length in (2, 3):
        getattr(model, method)(x[:, :length], *arguments)
    before = _peak_bytes()
    for _ in range(3):
        getattr(model, method)(x, *arguments)
    return _peak_bytes(), _peak_bytes() - before


def first_call(cell: str) -> float:
    """How much longer than later ones a new process's first forward and backward pass takes."""
    import tensorflow as tf

    import keras_gates as kg

    layer, x = kg.RNN(_cell(cell, 64, kg)), tf.ones((32, 100, 8))

    def step():
        with tf.GradientTape() as tape:
            y = layer(x)
        return tape.gradient(y, layer.trainable_weights)

    return elapsed(step) - seconds(step)


def long_matrix_state(length: int) -> tuple[int, int]:
    """The extra bytes of a DeltaNet's training step, and those of a state for each step."""
    import keras_gates as kg

    layer, case = kg.RNN(_cell("DeltaNet", 128, kg)), Case("LSTM", 32, length, 8, 128)
    model = keras.Sequential([keras.Input((None, 8), 32), layer, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return _peak_memory(model, case, "train_on_batch")[1], 32 * length * layer.state_size[0] * 4


def steady_step(case: Case, start: float) -> float:
    """A step's mean time over the four seconds from `start`, for processes that run together."""
    model, batch, steps = keras_peer.build(case, "ours"), case.data(), 0
    while time.time() < start:
        model.train_on_batch(*batch)
    while time.time() < start + 4:
        model.train_on_batch(*batch)
        steps += 1
    return 4 / steps


def step_with_gain(gain: float) -> float:
    """At a gain of 0.98 the gradient spends hundreds of steps among the denormal numbers."""
    import keras_gates as kg

    layer = kg.SimpleRNN(64, activation=None, recurrent_initializer=kg.Orthogonal(gain))
    model = keras.Sequential([keras.Input((6000, 1)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x, y = np.ones((32, 6000, 1), "float32"), np.ones((32, 64), "float32")
    return seconds(lambda: model.train_on_batch(x, y))


def _cell(name: str, units: int, library: object) -> keras.Layer:
    """One of ours, or one of the manual's examples."""
    import keras_gates as kg

    if name == "GRU(reset_after=False)":
        return library.GRUCell(units, reset_after=False)
    manual = (Path(__file__).parents[1] / "docs" / "own-cells.md").read_text(encoding="utf-8")
    names = {"__name__": "manual"}
    for block in re.findall(r"(?s)```python\n(.*?)```", manual):
        if "(kg.Cell):" in block:
            exec(block, names)
    return (names.get(f"{name}Cell") or getattr(kg, f"{name}Cell"))(units)


def cell_step(name: str, case: Case, fused: bool) -> float:
    import keras_gates as kg

    cell = _cell(name, case.units, kg if fused else keras.layers)
    layer = kg.RNN(cell) if fused else keras.layers.RNN(cell)
    shape = (case.length, case.features)
    model = keras.Sequential([keras.Input(shape), layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    return keras_peer.time_fit(model, case)


def input_share(source: list[str], options: dict) -> tuple[float, float]:
    """Seconds to make a batch, with nothing to hide behind, and to train an LSTM on one."""
    import keras_gates as kg
    from keras_gates.study.fitting import Fitting
    from keras_gates.study.settings import Settings

    fitting = Fitting(kg.load_task(source, **options), "lstm", Settings(steps=10**6), seed=0)
    batches = iter(fitting.batches())
    some = [next(batches) for _ in range(20)]
    making = seconds(lambda: next(batches))
    return making, seconds(lambda: [fitting.model.train_on_batch(*batch) for batch in some]) / 20


def reach_seconds() -> float:
    import keras_gates as kg

    model = keras.Sequential([keras.Input((None, 8)), keras.layers.LSTM(128)])
    x = np.random.default_rng(0).normal(size=(256, 1000, 8)).astype("float32")
    return elapsed(lambda: kg.measure_reach(model, x))


def context_seconds(library: str, examples: int, length: int, units: int, sequences: bool) -> tuple:
    """A `predict` pass, `measure_context` and `diagnose`, on the same examples."""
    import keras_gates as kg

    layer = (kg if library == "ours" else keras.layers).LSTM(units, return_sequences=sequences)
    model = keras.Sequential([keras.Input((None, 8)), layer, keras.layers.Dense(1)])
    x = np.random.default_rng(0).normal(size=(examples, length, 8)).astype("float32")
    kg.diagnose(model, x[:2])  # compiles the kernels
    return (
        seconds(lambda: model.predict(x, verbose=0)),
        elapsed(lambda: kg.measure_context(model, x, examples=examples)),
        elapsed(lambda: kg.diagnose(model, x, examples=examples)),
    )


def measuring_share() -> tuple[float, float]:
    """The seconds of bare `keras-gates compare` after its imports, and those spent measuring."""
    from keras_gates.cli.main import main
    from keras_gates.tracking import recorder

    spent = []

    def timed(measure):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = measure(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return result

        return call

    for name in ("measure_reach", "measure_context", "diagnose"):
        setattr(recorder, name, timed(getattr(recorder, name)))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(sys.stderr):
            return elapsed(lambda: main(["compare"])), sum(spent)
