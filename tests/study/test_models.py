"""Models from names."""

import numpy as np
import pytest
from support import assert_close, randomise

import keras_gates as kg
from keras_gates.layers.whole_model import recurrent_layers
from keras_gates.models.build import parameter_count, units_for
from keras_gates.models.names import KINDS, parse

TOKENS = np.array([[2, 3, 4], [4, 2, 0]], "int32")


def padded(tokens):
    return np.pad(tokens, [(0, 0), (0, 3)])


@pytest.mark.parametrize(
    "name", [*KINDS, "bi-gru-x2", "lstm-x3-res", "bi-lru-x2-res", "bi-rnn-max"]
)
def test_padding_changes_nothing_in_any_architecture(name):
    model = randomise(
        kg.build_model(name, kg.Shape("unaligned", 5, 6, tokens=5, padded=True), 4), 0.2
    )
    real = TOKENS != 0
    found = model([padded(TOKENS), padded(TOKENS)])
    assert_close(found[:, :3][real], model([TOKENS, TOKENS])[real])
    assert found._keras_mask.numpy().tolist() == padded(real).tolist()
    assert np.abs(found[:, 0] - model([TOKENS[::-1], padded(TOKENS)])[:, 0]).max() > 1e-7


@pytest.mark.parametrize("name", ["gru-x2-res", "bi-gru-x2-res"])
def test_a_residual_layer_that_adds_nothing_changes_nothing(name):
    shape = kg.Shape("many-to-one", 2, 3, tokens=5, padded=True)
    deep, shallow = (
        kg.build_model(name, shape, 4),
        kg.build_model(name.removesuffix("-x2-res"), shape, 4),
    )
    first = [w for w in deep.weights if "_2/" not in w.path]
    deep.set_weights([np.zeros(w.shape) for w in deep.weights])
    for weight, value in zip(first, shallow.get_weights(), strict=True):
        weight.assign(value)
    assert_close(deep(TOKENS), shallow(TOKENS))
    assert len(recurrent_layers(deep)) == 2 * len(recurrent_layers(shallow))


@pytest.mark.parametrize("name", ["rnn", "bi-lstm-x2", "indrnn", "lmu"])
def test_sizing_to_a_parameter_count(name):
    shape = kg.Shape("aligned", 30, 50, tokens=30)
    units = units_for(20_000, name, shape, embedding=8)
    misses = [
        abs(parameter_count(kg.build_model(name, shape, units + d, embedding=8)) - 20_000)
        for d in (0, -1, 1)
    ]
    assert misses[0] == min(misses)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lsmt", "Did you mean lstm"),
        ("lstm-x0", "depth of 0"),
        ("gru-res", "nothing to skip"),
        ("bi-lstm", "would read the answer"),
        ("lstm-max", "output at every step"),
        ("no_such_module:Cell", "can't be imported"),
        ("os:getcwd", "must be a cell class"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(ValueError, match=message):
        kg.build_model(name, kg.Shape("aligned", 3, 5, tokens=3, causal=True), 2)


def test_letter_case_is_forgiven_except_in_a_users_class():
    assert parse(" Bi-LSTM-x2 ").name == "bi-lstm-x2"
    assert parse("bi-cells:MyCell-x2").cell == "cells:MyCell"


def test_a_sequence_from_a_vector():
    model = kg.build_model("gru", kg.Shape("one-to-many", 5, 3, features=2), 4)
    first, second = (model([np.full((2, 2), value, "float32"), TOKENS]) for value in (0, 1))
    assert first.shape == (2, 3, 5)
    assert np.abs(first - second)[TOKENS != 0].min() > 0
