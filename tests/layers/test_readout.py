"""A cell's `readout` sees all steps, and no padding."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from support import assert_close, each_engine, flags, normal, randomise, sequence

import keras_gates as kg
from keras_gates.engines import fused


class Summing(kg.Cell):
    """The state is the input, and the output its running sum."""

    recurrent = False

    def __init__(self, units=1, **kwargs):
        super().__init__(units, **{"kernel_initializer": "ones"} | kwargs)

    def update(self, x, r, state, w):
        return x.h

    def readout(self, outputs, inputs):
        return ops.cumsum(outputs, axis=1)


@each_engine
def test_a_readout_that_mixes_steps_sees_them_all_for_the_last_output(engine):
    layer = kg.RNN(Summing(), engine=engine)
    assert layer(sequence(1, 2, 4, 8)) == 15


@each_engine
@settings(max_examples=25)
@given(
    real=st.lists(st.booleans(), min_size=5, max_size=5), switches=st.tuples(*[st.booleans()] * 3)
)
def test_padding_anywhere_changes_nothing(engine, real, switches):
    sequences, backwards, zeros = switches
    layer = kg.RNN(
        Summing(), sequences, False, backwards, zero_output_for_mask=zeros, engine=engine
    )
    x, mask, order = sequence(1, 2, 4, 8, 16), np.array([real]), -1 if backwards else 1
    expected = np.cumsum((x[..., 0] * mask)[:, ::order], axis=1)
    if zeros:
        expected *= mask[:, ::order]
    assert_close(layer(x, mask=mask)[..., 0], expected if sequences else expected[:, -1])


def test_a_readout_may_ask_for_the_mask():
    class Averaging(Summing):
        def readout(self, outputs, inputs, mask=None):
            count = ops.sum(ops.cast(mask, outputs.dtype), axis=1)[:, None, None]
            return 0 * outputs + ops.sum(outputs, axis=1, keepdims=True) / count

    assert kg.RNN(Averaging())(sequence(1, 2, 4, 8), mask=flags("0101")) == 5


class Convolving(Summing):
    """Its convolution starts at zero, so nothing is mixed until it has been trained."""

    def build(self, input_shape):
        super().build(input_shape)
        self.convolution = keras.layers.Conv1D(1, 2, padding="causal", kernel_initializer="zeros")
        self.convolution.build((None, None, 1))

    def readout(self, outputs, inputs):
        return outputs + self.convolution(outputs)


class Calling(Summing):
    def call(self, inputs, states, training=False):
        return super().call(inputs, states, training)


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (lambda: keras.layers.RNN(Summing()), "in `kg.RNN`"),
        (lambda: keras.layers.RNN(Convolving()), "in `kg.RNN`"),
        (lambda: keras.layers.RNN(Summing(dtype="mixed_bfloat16")), "in `kg.RNN`"),
        (lambda: keras.layers.RNN([Summing(), kg.GRUCell(1)]), "in `kg.RNN`"),
        (lambda: kg.RNN(Summing(activity_regularizer="l2")), "has an activity regulariser"),
        (lambda: kg.RNN(Calling()), "has a `call` of its own"),
    ],
)
def test_a_readout_that_mixes_steps_is_never_shown_single_ones(layer, remedy):
    model, x = keras.Sequential([keras.Input((4, 1)), layer()]), sequence(1, 2, 4, 8)
    for call in (model.predict_on_batch, model):
        with pytest.raises(ValueError, match=f"readout mixes time steps.*{remedy}"):
            call(x)


def test_a_readout_sees_all_steps_in_a_list_of_cells_and_once_accelerated():
    x = sequence(1, 2, 4, 8)
    assert kg.RNN([Summing(), Summing()])(x) == 1 + 3 + 7 + 15
    assert kg.accelerate(keras.layers.RNN(Summing()))(x) == 15


@pytest.mark.parametrize("noise", [0, 1])
def test_a_readout_of_each_step_alone_runs_in_the_stock_loop(noise):
    class Doubling(Summing):
        def build(self, input_shape):
            super().build(input_shape)
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")  # built when first called

        def readout(self, outputs, inputs):
            return self.dense(outputs) + inputs + noise * keras.random.uniform(ops.shape(inputs))

    layer, x = keras.layers.RNN(Doubling(), return_sequences=True), sequence(1, 2, 4, 8)
    for call in (layer, kg.accelerate(keras.layers.RNN(layer.cell, return_sequences=True))):
        assert_close(np.floor(call(x)), 2 * x)


@pytest.mark.parametrize("mixing", [False, True])
def test_the_lru_keeps_only_its_last_output_unless_its_activation_is_unknown(mixing, monkeypatch):
    kept, run, x = [], fused.run, normal(2, 4, 3)
    monkeypatch.setattr(fused, "run", lambda *args: kept.append(args[-1].sequences) or run(*args))
    activation = (lambda y: ops.cumsum(y, axis=1)) if mixing else "gelu"
    last, every = (kg.LRU(3, activation=activation, return_sequences=s) for s in (False, True))
    for layer in (last, every):
        layer.build(x.shape)
    assert_close(randomise(last)(x), randomise(every)(x)[:, -1])
    assert kept == [mixing, True]


def test_a_model_with_such_a_readout_is_measured():
    class Differencing(Summing):
        def readout(self, outputs, inputs):
            return outputs - ops.pad(outputs, [(0, 0), (1, 0), (0, 0)])[:, :-1]

    model = keras.Sequential([keras.Input((6, 1)), kg.RNN(Differencing(2))])
    assert kg.diagnose(model, normal(8, 6, 1)).reach.steps == 1
