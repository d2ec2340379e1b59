"""Keras models, ours and stock, through each interface that users call."""

import functools
import statistics
import time
from collections.abc import Callable

import keras
import numpy as np

from benchmarks.cases import DROPOUT, VOCABULARY, Case
from benchmarks.timing import ROUNDS, elapsed, repeats_for, seconds

Rounds = Callable[[int], list[float]]  # seconds a batch, in each of so many rounds


def build(case: Case, peer: str, stateful: bool = False, any_length: bool = False) -> keras.Model:
    if peer.startswith("ours"):
        import keras_gates as library
    else:
        library = keras.layers
    keras.utils.set_random_seed(0)

    def recurrent(sequences: bool) -> keras.Layer:
        dropout = DROPOUT if case.variant == "dropout" else 0
        kind = getattr(library, case.cell)
        layer = kind(case.units, return_sequences=sequences, dropout=dropout, stateful=stateful)
        return library.Bidirectional(layer) if case.variant == "bidirectional" else layer

    x, _ = case.data()
    shape = (case.batch, None, *x.shape[2:]) if any_length else x.shape
    layers = [keras.Input(batch_shape=shape, dtype=x.dtype.name)]
    if case.variant == "embedding":
        layers.append(keras.layers.Embedding(VOCABULARY, case.features))
    if case.variant == "masked":
        layers.append(keras.layers.Masking())
    if case.variant == "stacked":
        layers.append(recurrent(sequences=True))
    model = keras.Sequential([*layers, recurrent(case.sequences), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=True if peer.endswith("xla") else "auto")
    return model


class _Stopwatch(keras.callbacks.Callback):
    """Times epochs and predictions from their second batch on, past the input pipeline's start."""

    def __init__(self) -> None:
        super().__init__()
        self.laps: list[float] = []

    def _start(self, batch: int, *_: object, **__: object) -> None:
        if batch == 1:
            if keras.backend.backend() == "jax":  # it may still be working on the first
                import jax

                jax.block_until_ready(jax.live_arrays())
            self.started = time.perf_counter()

    def _stop(self, *_: object) -> None:
        self.laps.append(time.perf_counter() - self.started)

    on_train_batch_begin = on_predict_batch_begin = _start
    on_epoch_end = on_predict_end = _stop


def _batches(case: Case, count: int) -> list[np.ndarray]:
    return [np.concatenate([array] * (count + 1)) for array in case.data()]


def _fit_rounds(model: keras.Model, case: Case, callbacks: tuple = ()) -> Rounds:
    batch = case.data()
    steps = max(2, 2 * repeats_for(lambda: model.train_on_batch(*batch)))

    def rounds(count: int) -> list[float]:
        options = {"epochs": count, "verbose": 0, "callbacks": [watch := _Stopwatch(), *callbacks]}
        model.fit(*_batches(case, steps), batch_size=case.batch, **options)
        return [lap / steps for lap in watch.laps]

    return rounds


def _predict_rounds(model: keras.Model, case: Case) -> Rounds:
    x, _ = case.data()
    steps = max(2, 2 * repeats_for(lambda: model.predict_on_batch(x)))
    many, _ = _batches(case, steps)

    def rounds(count: int) -> list[float]:
        watch = _Stopwatch()
        for _ in range(count):
            model.predict(many, batch_size=case.batch, verbose=0, callbacks=[watch])
        return [lap / steps for lap in watch.laps]

    return rounds


def _median(rounds: Rounds) -> float:
    return statistics.median(rounds(ROUNDS + 1)[1:])


def time_fit(model: keras.Model, case: Case, callbacks: tuple = ()) -> float:
    return _median(_fit_rounds(model, case, callbacks))


def time_predict(model: keras.Model, case: Case) -> float:
    return _median(_predict_rounds(model, case))


def fit(case: Case, peer: str) -> float:
    return time_fit(build(case, peer), case)


def predict(case: Case, peer: str) -> float:
    return time_predict(build(case, peer), case)


def _action(interface: str, case: Case, peer: str) -> Callable[[], object]:
    """One batch through "eager", "loop" or "stream"."""
    if interface == "stream":
        model, (x, _) = build(case, peer, stateful=True), case.data()
        return lambda: model.predict_on_batch(x)

    import tensorflow as tf

    model, (x, y) = build(case, peer), map(tf.constant, case.data())

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    run = tf.function(step, jit_compile=peer == "xla") if interface == "loop" else step
    return lambda: run(x, y).numpy()


def eager(case: Case, peer: str) -> float:
    return seconds(_action("eager", case, peer))


def loop(case: Case, peer: str) -> float:
    return seconds(_action("loop", case, peer))


def stream(case: Case, peer: str) -> float:
    return seconds(_action("stream", case, peer))


def one_round(interface: str, case: Case) -> float:
    """Of our layer. The model is kept for the next round."""
    return _warm_rounds(interface, case)(1)[0]


@functools.lru_cache(1)
def _warm_rounds(interface: str, case: Case) -> Rounds:
    if interface in ("fit", "predict"):
        rounds = (_fit_rounds if interface == "fit" else _predict_rounds)(build(case, "ours"), case)
        rounds(1)
        return rounds
    repeats = repeats_for(action := _action(interface, case, "ours"))
    return lambda count: [elapsed(action, repeats) / repeats for _ in range(count)]
