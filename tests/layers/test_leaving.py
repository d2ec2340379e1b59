"""Saving, copying and exporting."""

import copy
import pickle
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import STANDARD, assert_close, each_cell, normal, randomise, run_python

import keras_gates as kg

X = normal(2, 6, 3)
X[0, 4:] = 0
LAYERS = [
    name
    for name in kg.__all__
    if f"{name}Cell" in kg.__all__  # so that a new architecture can't be forgotten here
]


def model_of(library, cell, shape=(None, None, 3), masked=False):
    kind = getattr(library, cell)
    layers = [library.Bidirectional(kind(4, return_sequences=True)), kind(5), keras.layers.Dense(2)]
    masking = [keras.layers.Masking()] * masked
    return randomise(keras.Sequential([keras.Input(batch_shape=shape), *masking, *layers]), 0.3)


@pytest.mark.parametrize("cell", LAYERS)
def test_every_layer_survives_saving_pickling_and_cloning(cell, tmp_path):
    model = model_of(kg, cell, masked=True)
    model.save(tmp_path / "model.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for other in (
        keras.saving.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
        clone,
    ):
        assert type(other.layers[2]) is getattr(kg, cell)
        assert_close(other(X), model(X), 0)


def test_the_engine_option_is_saved():
    layer = copy.deepcopy(kg.Bidirectional(kg.GRU(2, engine="portable")))
    layer(X)
    assert layer.last_engine.name == layer.backward_layer.engine == "portable"


@each_cell
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("libraries", [(kg, keras.layers), (keras.layers, kg)], ids=["out", "in"])
def test_weights_are_exchanged_with_stock_layers(cell, name, libraries, tmp_path):
    source, target = (model_of(library, cell) for library in libraries)
    randomise(target, seed=5)
    (source.save if name == "model.keras" else source.save_weights)(tmp_path / name)
    target.load_weights(tmp_path / name)
    assert_close(target(X), source(X))


@pytest.mark.parametrize(
    "imports", ["keras_gates, keras", "keras, keras_gates", "keras_gates, tensorflow, keras"]
)
def test_importing_the_package_is_all_that_loading_needs(imports, tmp_path):
    model_of(kg, "JANET").save(path := tmp_path / "model.keras")
    code = f"import {imports}; print(type(keras.saving.load_model(r'{path}').layers[1]).__name__)"
    assert run_python(code).strip() == "JANET"


@pytest.mark.filterwarnings("ignore")  # the converters' own
def test_exports_run_in_a_process_without_this_package(tmp_path):
    expected = {}
    for cell in (*STANDARD, "SLSTM"):
        model = model_of(kg, cell, masked=True)
        model.compile("sgd", "mse")
        model.fit(X, normal(2, 2), verbose=0)  # leaves fused graphs behind
        expected[cell] = model.predict(X, verbose=0)
        model.export(tmp_path / cell, verbose=False)
        model.export(tmp_path / f"{cell}.onnx", format="onnx", verbose=False)
        fixed = model_of(kg, cell, X.shape, masked=True)
        fixed.set_weights(model.get_weights())
        (tmp_path / f"{cell}.tflite").write_bytes(
            tf.lite.TFLiteConverter.from_keras_model(fixed).convert()
        )
    np.savez(tmp_path / "expected.npz", x=X, **expected)
    code = """
        import sys
        sys.modules["keras_gates"] = None
        import numpy as np, onnxruntime, tensorflow as tf
        expected = dict(np.load("expected.npz"))
        x = expected.pop("x")
        longer = np.pad(x, [(0, 0), (0, 3), (0, 0)])
        for cell, y in expected.items():
            onnx = onnxruntime.InferenceSession(f"{cell}.onnx")
            lite = tf.lite.Interpreter(f"{cell}.tflite")
            lite.allocate_tensors()
            lite.set_tensor(lite.get_input_details()[0]["index"], x)
            lite.invoke()
            saved = tf.saved_model.load(cell)
            for found in (
                saved.serve(longer),
                onnx.run(None, {onnx.get_inputs()[0].name: longer})[0],
                lite.get_tensor(lite.get_output_details()[0]["index"]),
            ):
                np.testing.assert_allclose(found, y, atol=1e-5)
        print(len(expected))
    """
    assert run_python(code, cwd=tmp_path).split()[-1] == "4"


def our_ops(path):
    return re.findall(b"KerasGates|XlaCallModule|PyFunc", (path / "saved_model.pb").read_bytes())


@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_mode_graphs_are_exported_without_the_kernels(jit_compile, tmp_path):
    model, spec = model_of(kg, "LSTM"), tf.TensorSpec((None, None, 3))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("sample", lambda x: model(x, training=True), [spec])
    archive.write_out(str(tmp_path / "archive"), verbose=False)

    module = tf.Module()
    module.weights = [weight.value for weight in model.variables]
    module.sample = tf.function(lambda x: model(x, training=True), [spec], jit_compile=jit_compile)
    module.sample(X)
    assert model.layers[1].last_engine.name == "fused"
    tf.saved_model.save(module, str(tmp_path / "module"))
    for path in (tmp_path / "archive", tmp_path / "module"):
        assert not our_ops(path)
        loaded = tf.saved_model.load(str(path))
        assert_close(loaded.sample(X), model(X))


def test_a_graph_that_holds_the_kernels_refuses_to_be_saved(tmp_path):
    model, module = model_of(kg, "GRU"), tf.Module()
    module.weights = [weight.value for weight in model.variables]
    traced = tf.function(lambda x: model(x, training=True)).get_concrete_function(
        tf.TensorSpec((2, 6, 3))
    )
    with pytest.raises(ValueError, match='engine="portable"'):
        tf.saved_model.save(module, str(tmp_path / "model"), signatures=traced)
    assert not (tmp_path / "model" / "saved_model.pb").exists()
