"""Truncated backpropagation through time."""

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
    score,
    sum_rnn,
    twins,
)

import keras_gates as kg


@each_cell
@each_engine
def test_it_equals_chunks_with_the_state_carried_by_hand(cell, engine):
    x = normal(3, 10, 2)
    ours, stock = twins(cell, x.shape, engine=engine, return_sequences=True, return_state=True)
    found = outputs_and_gradients(kg.truncate_bptt(ours, 4), x, training=True)
    x, outputs, states = tf.constant(x), [], None
    with tf.GradientTape() as tape:
        tape.watch(x)
        for chunk in (x[:, :2], x[:, 2:6], x[:, 6:]):
            y, *states = stock(chunk, initial_state=states and list(map(tf.stop_gradient, states)))
            outputs.append(y)
        results = [tf.concat(outputs, axis=1), *states]
        total = score(results)
    assert_close(found, [*results, *tape.gradient(total, [x, *stock.trainable_weights])])


@each_engine
@pytest.mark.parametrize(("backwards", "expected"), [(False, "000101"), (True, "110000")])
def test_chunks_count_real_steps_and_only_in_training(engine, backwards, expected):
    layer = kg.truncate_bptt(sum_rnn(engine=engine, go_backwards=backwards), 2)
    x, mask = np.ones((1, 6, 1), "float32"), flags("110101")
    for training, reached in ((True, flags(expected)), (False, mask)):
        _, dx, *_ = outputs_and_gradients(layer, x, mask=mask, training=training)
        assert ((dx[..., 0] != 0) == reached).numpy().all()


def test_hooks_show_the_cut_in_a_stock_model_until_it_is_undone():
    model = keras.Sequential([keras.Input((4, 1)), sum_rnn(library=keras.layers, name="rnn")])
    model.compile(keras.optimizers.SGD(0.0), lambda _, y: y)
    flow = kg.GradientFlow()
    for steps in (2, None):
        kg.truncate_bptt(model, steps).fit(
            np.ones((1, 4, 1)), np.ones(1), callbacks=[flow], verbose=0
        )
    assert flow.norms["rnn"]["h"].tolist() == [[0, 0, 1, 1], [1, 1, 1, 1]]
