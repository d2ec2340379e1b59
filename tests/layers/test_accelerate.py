"""`accelerate` changes a model's speed and nothing else."""

import zipfile

import keras
import pytest
from keras import layers
from support import assert_close, normal, randomise

import keras_gates as kg
from keras_gates.layers.whole_model import recurrent_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")  # of stock layers

X, Y = normal(8, 5, 3), normal(8, 2)
X[:4, 3:] = 0


def sequential():
    stack = [layers.Masking(), layers.LSTM(4, return_sequences=True), layers.GRU(2)]
    return keras.Sequential([keras.Input((5, 3)), *stack])


def functional():
    inputs = keras.Input((5, 3))
    both = layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True))(inputs)
    return keras.Model(inputs, layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)])(both))


def nested():
    return keras.Sequential([keras.Input((5, 3)), sequential(), layers.Dense(2)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = {"stack": [layers.GRU(4, return_sequences=True), layers.LSTM(2)]}
        self(X)

    def call(self, x):
        for layer in self.parts["stack"]:
            x = layer(x)
        return x


def engines(model):
    return {layer.last_engine.name for layer in recurrent_layers(model).values()}


@pytest.mark.parametrize("build", [sequential, functional, nested, Subclassed])
def test_a_model_that_has_already_trained_goes_on_as_it_would_have(build):
    stock, fast = models = [randomise(build()), randomise(build())]
    for model in models:
        model.compile("adam", "mse")
        model.fit(X, Y, shuffle=False, verbose=0)
        model.predict(X, verbose=0)
    assert kg.accelerate(kg.accelerate(fast)) is fast
    for model in models:
        model.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    assert engines(fast) == {"fused"}
    assert_close(fast.get_weights(), stock.get_weights())
    assert_close(fast.predict(X, verbose=0), stock.predict(X, verbose=0))


def test_it_saves_and_exports_as_stock_keras(tmp_path):
    model = kg.accelerate(functional())
    expected = model(X)
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert b"keras_gates" not in archive.read("config.json")
    loaded = kg.accelerate(keras.saving.load_model(tmp_path / "model.keras"))
    assert_close(loaded(X), expected, 0)
    assert engines(loaded) == {"fused"}
    loaded.export(tmp_path / "exported", verbose=False)
    assert b"KerasGates" not in (tmp_path / "exported" / "saved_model.pb").read_bytes()


def test_other_recurrent_layers_keep_working():
    x = normal(2, 3, 6, 2)
    model = keras.Sequential(
        [keras.Input((3, 6, 2)), layers.ConvLSTM1D(2, 3), layers.GRU(2, reset_after=False)]
    )
    expected = model(x)
    assert_close(kg.accelerate(model)(x), expected)
    assert [layer.last_engine.name for layer in model.layers] == ["portable", "fused"]


def test_it_says_which_layers_stay_slow_and_why(caplog):
    slow = {
        "across": (layers.LSTM, {"activation": lambda x: keras.ops.flip(x, 1)}, "Flip"),
        "unrolled": (layers.LSTM, {"unroll": True}, "unroll=True"),
        "half": (layers.GRU, {"dtype": "mixed_float16"}, "float16"),
    }
    stack = [kind(2, return_sequences=True, name=n, **o) for n, (kind, o, _) in slow.items()]
    model = kg.accelerate(keras.Sequential([keras.Input((5, 3)), *stack, layers.LSTM(2)]))
    assert len(caplog.messages) == len(slow)
    for line, (name, (_, _, reason)) in zip(caplog.messages, slow.items(), strict=True):
        assert f'"{name}"' in line and reason in line
    foretold = kg.unfused_layers(model)
    model.predict(X, verbose=0)
    assert foretold == {layer.name: layer.last_engine.reason for layer in stack}
    model.compile("sgd", "mse", jit_compile=True)
    assert kg.unfused_layers(model) == foretold


def test_a_model_within_the_model_is_traced_anew():
    model = nested()
    (inner := model.layers[0]).predict(X, verbose=0)
    kg.accelerate(model)
    inner.predict(X, verbose=0)
    assert engines(inner) == {"fused"}
