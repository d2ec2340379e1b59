"""The layers and the measures."""

import keras
import numpy as np
from keras import ops

import keras_gates as kg
from keras_gates.framework import backends

RNG = np.random.default_rng
X = RNG(0).normal(size=(4, 6, 3)).astype("float32")
MASK = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 0, 1], [1, 1, 1, 0, 0, 0], [0] * 6], bool)
LAYERS = (
    *("SimpleRNN", "LSTM", "GRU", "SigmoidRNN", "IRNN", "ChronoLSTM", "LeakyRNN", "JordanRNN"),
    *("SkipRNN", "DeepTransitionRNN", "LMU", "JANET", "IndRNN", "MinGRU", "LRU", "SLSTM"),
)


def randomised(model):
    rng = RNG(1)
    for weight in model.trainable_weights:
        weight.assign(0.4 * rng.normal(size=weight.shape).astype("float32"))
    return model


def scenario_layers():
    """Each layer's outputs under an awkward mask, every other one backwards."""
    for n, name in enumerate(LAYERS):
        layer = getattr(kg, name)(
            3, return_sequences=True, return_state=True, go_backwards=n % 2 > 0
        )
        layer.build(X.shape)
        yield name, randomised(layer)(X, mask=MASK)
        assert layer.last_engine.name == "fused"
    layer = kg.LRU(3)
    layer.build(X.shape)
    yield "last output", randomised(layer)(X, mask=MASK)


def scenario_readouts():
    """In the stock loop of `predict`, a readout may read single steps but not mix them."""
    for activation in (lambda y: 2 * y, lambda y: ops.cumsum(y, axis=1)):
        model = keras.Sequential([keras.layers.RNN(kg.LRUCell(3, activation=activation))])
        model.build(X.shape)
        try:
            yield "single steps", randomised(model).predict(X, verbose=0)
        except ValueError as error:
            yield "mixed steps", np.array("mixes time steps" in str(error), "float32")


def stack():
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            keras.layers.Embedding(5, 3, mask_zero=True),
            kg.Bidirectional(kg.LSTM(3, return_sequences=True, name="lstm")),
            kg.LRU(3, return_sequences=True, name="lru"),
            keras.layers.GRU(3, name="gru"),
            keras.layers.Dense(3, "softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    return randomised(model), RNG(2).integers(1, 5, (4, 6)) * (MASK | np.eye(4, 6, dtype=bool))


def scenario_training():
    on_cpu = backends.accelerator_of
    for name, placement in {"fit": on_cpu, "fit with a parallel scan": lambda _: "GPU"}.items():
        backends.accelerator_of = placement
        model, tokens = stack()
        kg.accelerate(model) if placement is not on_cpu else kg.truncate_bptt(model, 4)
        model.fit(tokens, np.arange(4) % 3, epochs=2, shuffle=False, verbose=0)
        assert ("parallel" in model.get_layer("lru").last_engine.reason) == (
            placement is not on_cpu
        )
        model.save("trained.keras")
        yield name, [*model.get_weights(), keras.saving.load_model("trained.keras")(tokens)]
    backends.accelerator_of = on_cpu


def scenario_measures():
    model, tokens = stack()
    y, without_softmax = np.arange(4) % 3, keras.Model(model.inputs[0], model.layers[-2].output)
    reach = kg.measure_reach(without_softmax, tokens)
    states = reach.states["backward_lstm"]["c"].log10_norm[1:], reach.states["gru"]["h"].log10_norm
    yield "reach", [reach.log10_norm, reach.steps, *states]
    yield "reach of the loss", kg.measure_reach(model, tokens, y).log10_norm
    context = kg.measure_context(model, tokens, y)
    assert context.effect[0] > 0.01
    yield "context", [context.kept, context.effect, context.loss, context.by_feature]

    tenth = kg.SimpleRNN(
        1, None, kernel_initializer="ones", recurrent_initializer=kg.Identity(0.125)
    )
    linear = keras.Sequential([keras.Input((None, 1)), tenth])
    curve = kg.measure_reach(linear, ops.ones((1, 500, 1))).log10_norm
    np.testing.assert_allclose(curve, np.log10(0.125) * np.arange(500), atol=1e-9)  # to 1e-451
    assert keras.backend.standardize_dtype(linear(np.ones((1, 2, 1))).dtype) == "float32"
