"""Cells of one's own are traced on each backend, and only where that changes nothing."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import ops

import keras_gates as kg

sys.path.insert(0, str(Path(__file__).parents[1]))
import rich_cells

X = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")


def trained(cell, library=kg):
    """The weights after a step of `fit`, and the engine."""
    model = keras.Sequential([keras.Input((5, 3)), layer := library.RNN(cell)])
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(0.4 * rng.normal(size=weight.shape))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.train_on_batch(X, np.ones((4, 4)))
    return model.get_weights(), getattr(layer, "last_engine", None)


def assert_trains_as_in_keras(make, engine):
    (ours, choice), (stock, _) = trained(make()), trained(make(), keras.layers)
    assert choice.name == engine, choice
    for a, b in zip(ours, stock, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def scenario_whole_steps():
    class Scaled(kg.Cell):
        def build(self, shape):
            super().build(shape)
            self.scale = self.add_weight((self.units,))

        def update(self, x, r, state, w):
            squashed = keras.activations.mish(self.scale * x.h + ops.sigmoid(self.scale) * r.h)
            return ops.multiply(np.arange(4, dtype="float32") / 4, squashed)

    for kind in (rich_cells.LayerNormLSTM, rich_cells.DeltaNet, Scaled):
        assert_trains_as_in_keras(lambda kind=kind: kind(4), "fused")


def scenario_a_custom_gradient_is_not_lost():
    def nothing(*args, upstream=None):
        return 0 * (args[0] if upstream is None else upstream)

    blocked = ops.custom_gradient(lambda x: (x, nothing))  # no op is seen inside it
    assert_trains_as_in_keras(lambda: kg.SimpleRNNCell(4, blocked), "portable")
