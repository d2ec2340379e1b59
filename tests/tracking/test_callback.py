"""`MlflowCallback` in a user's own `fit`, on SQLite and against a real server."""

import gc
import math
import os
import pickle
import subprocess
import sys

import keras
import mlflow
import numpy as np
import pytest
import tensorflow as tf
from support import run_python, sum_rnn

import keras_gates as kg
from keras_gates.tracking import store, ui
from keras_gates.tracking.run_log import RunLog

X, Y = np.ones((8, 6, 1), "float32"), np.zeros((8, 1), "float32")


def fit(*callbacks, epochs=2):
    model = keras.Sequential([keras.Input((6, 1)), sum_rnn(0.5, keras.layers, name="my>rnn")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    model.fit(X, Y, batch_size=2, epochs=epochs, verbose=0, callbacks=list(callbacks))


def history(client, run_id, key):
    return [(point.step, point.value) for point in client.get_metric_history(run_id, key)]


def test_a_new_run_gets_the_closed_forms(workdir):
    fit(callback := kg.MlflowCallback(X, Y))
    client = mlflow.MlflowClient(store.default_uri())
    assert client.get_run(callback.run_id).info.status == "FINISHED"
    expected = [(k, k * math.log10(0.5)) for k in range(6)]
    np.testing.assert_allclose(
        history(client, callback.run_id, "reach/log10_norm"), expected, atol=1e-9
    )
    flow = history(client, callback.run_id, "flow/my_rnn/h/log10_norm")
    np.testing.assert_allclose(flow, [(5 - k, value) for k, value in expected[::-1]], atol=1e-6)
    assert history(client, callback.run_id, "loss") == [(step, 2 - 0.5**5) for step in range(8)]
    assert [step for step, _ in history(client, callback.run_id, "reach/steps")] == [0, 4, 8]
    assert not any(path.is_file() for path in (workdir / "mlruns" / "unsent").rglob("*"))


def test_the_active_run_beside_autolog(workdir):
    output = run_python("""
        import keras, mlflow, numpy as np, keras_gates as kg
        mlflow.set_tracking_uri("sqlite:///own.db")
        mlflow.keras.autolog(log_models=False)
        model = keras.Sequential([keras.Input((6, 1)), keras.layers.GRU(1)])
        model.compile("sgd", "mse")
        x, y = np.ones((8, 6, 1)), np.zeros((8, 1))
        with mlflow.start_run() as run:
            model.fit(x, y, batch_size=2, epochs=2, verbose=0, callbacks=[kg.MlflowCallback(x)])
            client, run_id = mlflow.MlflowClient(), run.info.run_id
            print(client.get_run(run_id).info.status)
        mlflow.flush_async_logging()
        for key in ("loss", "batch_loss", "grad_norm"):
            print(len(client.get_metric_history(run_id, key)))
        print(len(mlflow.search_runs()))
    """)
    assert output.split()[-5:] == ["RUNNING", "2", "8", "8", "1"]


def test_a_failed_fit_leaves_no_run_running(workdir):
    callback = kg.MlflowCallback(X)
    with pytest.raises(ZeroDivisionError):
        fit(callback, keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0))
    run_id = callback.run_id
    del callback
    gc.collect()
    client = mlflow.MlflowClient(store.default_uri())
    assert client.get_run(run_id).info.status == "FAILED"
    assert len(history(client, run_id, "grad_norm")) == 4


def test_numbers_that_mlflow_would_spoil(workdir):
    where = store.Store("numbers")
    log = RunLog.new(where, "run")
    log.metrics({"infinite": math.inf, "tiny": np.float64(1.2e-300)}, np.int64(3))
    log.close("FINISHED")
    assert history(where.client, log.run_id, "tiny") == [(3, 1.2e-300)]
    assert math.isnan(where.client.get_run(log.run_id).data.metrics["infinite"])


def test_processes_that_meet_a_new_store_together(tmp_path):
    (folder := tmp_path / "100% odd? #1").mkdir()
    code = "from keras_gates.tracking.store import Store; print(Store('shared').experiment_id)"
    options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(3)]
    assert [process.communicate()[0].strip() for process in processes] == [b"1"] * 3
    assert (folder / "mlruns" / "mlflow.db").exists() and list(tmp_path.iterdir()) == [folder]


def test_a_server_that_goes_away_costs_neither_training_nor_records(workdir, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    database = f"sqlite:///{workdir}/server.db"
    store.connect(database)
    code = """
        import keras, numpy as np, psutil, sys, keras_gates as kg
        from keras_gates.tracking import outbox
        outbox.PATIENCE_SECONDS = 1
        server = psutil.Process(int(sys.stdin.read()))
        stop = lambda *_: [process.kill() for process in server.children(recursive=True)]
        model = keras.Sequential([keras.Input((6, 1)), kg.GRU(1)])
        model.compile("sgd", "mse")
        x, y = np.ones((8, 6, 1)), np.zeros((8, 1))
        callbacks = [kg.MlflowCallback(x), keras.callbacks.LambdaCallback(on_epoch_begin=stop)]
        model.fit(x, y, batch_size=2, epochs=1, verbose=0, callbacks=callbacks)
        print(callbacks[0].run_id)
    """
    with ui.serving(database, 0) as (address, server):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        run_id = run_python(code, input=str(server.pid)).split()[-1]
    with ui.serving(database, int(address.rpartition(":")[2])):
        client = mlflow.MlflowClient(address)
        assert not history(client, run_id, "grad_norm")
        subprocess.run([sys.executable, "-m", "keras_gates", "sync"], check=True, env=os.environ)
        assert len(history(client, run_id, "grad_norm")) == 4
        assert client.get_run(run_id).info.status == "FINISHED"
        assert "reach.png" in {artifact.path for artifact in client.list_artifacts(run_id)}


def test_a_password_is_never_shown():
    assert store.shown("https://me:secret@example.org:5000/x") == "https://example.org:5000/x"


def test_an_experiment_chosen_in_mlflows_own_default_store(workdir):
    output = run_python("""
        import keras, mlflow, numpy as np, keras_gates as kg
        experiment = mlflow.set_experiment("mine")
        model = keras.Sequential([keras.Input((6, 1)), kg.GRU(1)])
        model.compile("sgd", "mse")
        callback = kg.MlflowCallback(x := np.ones((2, 6, 1)))
        model.fit(x, x[:, 0], verbose=0, callbacks=[callback])
        print(mlflow.get_run(callback.run_id).info.experiment_id == experiment.experiment_id)
    """)
    assert output.split()[-1] == "True"


@pytest.mark.parametrize(
    "options", [{"tokens": "abc"}, {"y": np.ones((8, 7, 3))}], ids=["tokens", "y"]
)
def test_wrong_arguments_fail_before_the_training(options, workdir):
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: pytest.fail("trained"))
    with pytest.raises(ValueError, match=r"`tokens` 3|don't fit"):
        fit(kg.MlflowCallback(X, **options), stop)
    gc.collect()


def test_a_fit_that_diverges_is_not_stopped(workdir):
    def spoil(*_):
        callback.model.set_weights([weight * np.nan for weight in callback.model.get_weights()])

    fit(callback := kg.MlflowCallback(X, Y), keras.callbacks.LambdaCallback(on_epoch_begin=spoil))
    run = mlflow.MlflowClient(store.default_uri()).get_run(callback.run_id)
    assert run.info.status == "FINISHED" and math.isnan(run.data.metrics["reach/steps"])


def is_plain(data):
    if type(data) is dict:
        return all(type(key) is str and is_plain(value) for key, value in data.items())
    if type(data) is list:
        return all(map(is_plain, data))
    if type(data) is np.ndarray:
        return data.dtype.kind in "biuf"
    return type(data) in (type(None), bool, int, float, str)


def test_the_state_is_plain_data_and_restores_everything(workdir):
    fit(first := kg.MlflowCallback(X))
    state = first.state()
    assert is_plain(state)
    (second := kg.MlflowCallback(X)).restore(pickle.loads(pickle.dumps(state)))
    for name in ("steps", "steps_done", "norms", "shares", "weight_norms", "grad_norm", "clipped"):
        np.testing.assert_equal(getattr(second, name), getattr(first, name))
    assert list(second.reach_history) == [0, 4, 8]
    before, after = first.reach_history[8], second.reach_history[8]
    for a, b in ((before, after), (before.states["my>rnn"]["h"], after.states["my>rnn"]["h"])):
        assert a.decay_window == b.decay_window
        np.testing.assert_equal(vars(a) | {"states": None}, vars(b) | {"states": None})


def halving_model(*first, optimizer=None, **options):
    model = keras.Sequential([*first, sum_rnn(0.5, name="rnn")])
    model.compile(optimizer or keras.optimizers.SGD(0.01), "mae", **options)
    return model


class Logged:
    """A callback's run, as the store has it."""

    def __init__(self, callback):
        self.client, self.run_id = mlflow.MlflowClient(store.default_uri()), callback.run_id
        self.run = self.client.get_run(self.run_id)
        self.files = {artifact.path for artifact in self.client.list_artifacts(self.run_id)}

    def __getitem__(self, key):
        return history(self.client, self.run_id, key)


def trained(model, callbacks, x=X, y=Y, **options):
    model.fit(x, y, **{"batch_size": 2, "verbose": 0, "callbacks": callbacks} | options)
    logged = Logged(next(c for c in callbacks if isinstance(c, kg.MlflowCallback)))
    assert logged.run.info.status == "FINISHED"
    return logged


def assert_decays_by(curve, weight):
    """The curve of `sum_rnn` falls by its recurrent weight at each lag."""
    np.testing.assert_allclose(np.diff([value for _, value in curve]), [np.log10(weight)] * 5, 1e-5)


def recurrent_weight(model):
    return model.get_weights()[1].item()


def test_reach_is_that_of_the_weights_which_fit_leaves(workdir):
    model, seen = halving_model(keras.Input((6, 1))), []
    callbacks = [
        kg.MlflowCallback(X),
        keras.callbacks.History(),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(recurrent_weight(model))
        ),
        keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True),
    ]
    logged = trained(model, callbacks, epochs=4)
    assert recurrent_weight(model) == seen[0] != seen[-1]
    assert_decays_by(logged["reach/log10_norm"], seen[0])
    assert [step for step, _ in logged["reach/decay"]] == [0, 4, 8, 12]


def test_a_subclass_reads_the_measures_at_the_end_of_training(workdir):
    class Reading(kg.MlflowCallback):
        def on_train_end(self, logs=None):
            super().on_train_end(logs)
            self.seen = self.diagnosis.reach.decay

    callbacks = [
        Reading(X),
        keras.callbacks.EarlyStopping("loss"),
        keras.callbacks.CSVLogger("log"),
    ]
    trained(model := halving_model(keras.Input((6, 1))), callbacks)
    assert callbacks[0].seen == pytest.approx(math.log10(recurrent_weight(model)))


def test_reach_is_that_of_averaged_weights(workdir):
    optimizer = keras.optimizers.SGD(0.01, use_ema=True, ema_momentum=0.5)
    model = halving_model(keras.Input((6, 1)), optimizer=optimizer)
    callbacks = [kg.MlflowCallback(X), keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]
    logged = trained(model, callbacks, epochs=2, validation_data=(X, Y))
    assert_decays_by(logged["reach/log10_norm"], recurrent_weight(model))


def test_a_fit_restored_from_a_backup(workdir):
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (1 - epoch))
    callbacks = [kg.MlflowCallback(X), keras.callbacks.BackupAndRestore("backup")]
    with pytest.raises(ZeroDivisionError):
        trained(first := halving_model(keras.Input((6, 1))), [*callbacks, crash], epochs=2)
    failed = callbacks[0].run_id
    logged = trained(halving_model(keras.Input((6, 1))), callbacks, epochs=2)
    assert logged.client.get_run(failed).info.status == "FAILED"
    assert logged["reach/decay"][0][1] == pytest.approx(math.log10(recurrent_weight(first)))
    assert not logged["reach_before/log10_norm"]


def test_each_fold_starts_afresh_and_a_further_fit_goes_on(workdir):
    callback = kg.MlflowCallback(X)
    for _ in range(2):
        logged = trained(model := halving_model(keras.Input((6, 1))), [callback])
        assert [step for step, _ in logged["loss"]] == callback.steps.tolist() == [0, 1, 2, 3]
        assert_decays_by(logged["reach_before/log10_norm"], 0.5)
    assert [step for step, _ in trained(model, [callback])["loss"]] == [4, 5, 6, 7]
    assert list(callback.reach_history) == [0, 4, 8]


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"steps_per_execution": 3}], ids=str
)
def test_a_sequential_without_an_input(options, workdir):
    logged = trained(model := halving_model(**options), [kg.MlflowCallback(X, Y)])
    assert_decays_by(logged["reach_before/log10_norm"], 0.5)
    (plain := halving_model(**options)).fit(X, Y, batch_size=2, verbose=0)
    np.testing.assert_allclose(model.get_weights(), plain.get_weights(), 1e-6)
    assert model.input_shape == plain.input_shape


def test_text_vectorization_in_the_model(workdir):
    texts = np.array(["a b c", "c b a", "b b", "a"] * 2, object)
    words = keras.layers.TextVectorization(vocabulary=list("abc"), output_sequence_length=3)
    layers = [words, keras.layers.Embedding(5, 2), kg.GRU(1)]
    model = keras.Sequential([keras.Input((), dtype="string"), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    gru = model.layers[-1]  # becomes a sum of the embeddings, in which all three words count
    model.layers[1].set_weights([np.outer(range(5), [0.01, 0.01])])
    gru.set_weights([np.array([[0, 0, 1]] * 2), np.zeros((1, 3)), np.array([[5, 0, 0], [0] * 3])])
    logged = trained(model, [callback := kg.MlflowCallback(texts)], texts)
    assert len(logged["reach/log10_norm"]) == 3 and {"reach.png", "flow.png"} <= logged.files
    assert callback.context.steps == logged.run.data.metrics["context/steps"] == 3


@pytest.mark.parametrize("kind", ["convolution", "attention"])
def test_a_model_with_no_recurrent_layer_gets_its_measures(kind, workdir):
    inputs, x = keras.Input((6, 1)), np.random.default_rng(0).normal(size=X.shape)
    if kind == "convolution":
        mixed = keras.layers.Conv1D(1, 3, padding="causal")(inputs)
    else:
        mixed = keras.layers.MultiHeadAttention(1, 2)(inputs, inputs)
    (model := keras.Model(inputs, mixed[:, -1])).compile("sgd", "mse")
    logged = trained(model, [callback := kg.MlflowCallback(x, Y)], x)
    assert len(logged["reach/log10_norm"]) == (3 if kind == "convolution" else 6)
    assert np.isfinite(logged["loss"] + logged["grad_norm"]).all() and len(logged["loss"]) == 4
    assert "reach.png" in logged.files and callback.context and not callback.missed


def test_two_callbacks_fill_a_run_each(workdir):
    callbacks = [kg.MlflowCallback(X), kg.MlflowCallback(X, every=3)]
    assert len(trained(halving_model(keras.Input((6, 1))), callbacks)["loss"]) == 4
    assert [step for step, _ in Logged(callbacks[1])["loss"]] == [0, 3]
    assert Logged(callbacks[1]).run.info.status == "FINISHED"


@pytest.mark.parametrize(
    ("failing", "missed", "lost"),
    [
        ("tracking.recorder.measure_reach", "reach", {"reach_before/log10_norm"}),
        ("tracking.recorder.diagnose", "the diagnosis", {"reading.txt"}),
        ("tracking.measurements.plot_reach", "reach.png", {"reach.png"}),
    ],
)
def test_a_failing_measurement_costs_only_itself(failing, missed, lost, workdir, monkeypatch):
    def fail(model, x=None, y=None, **options):
        raise MemoryError("too large")

    monkeypatch.setattr(f"keras_gates.{failing}", fail)
    model, callback = halving_model(keras.Input((6, 1))), kg.MlflowCallback(X, Y)
    with pytest.warns(UserWarning, match=f"could not record {missed}: MemoryError") as warned:
        logged = trained(model, [callback], epochs=2)
    assert len(warned) == 1 and int(model.optimizer.iterations) == 8
    assert logged.run.data.tags["missed"] == f"{missed}: MemoryError: too large"
    everything = {"loss", "reach_before/log10_norm", "reach/log10_norm", "context/steps"}
    everything |= {"reading.txt", "reach.png", "flow.png", "measurements.npz"}
    assert everything - logged.files - set(logged.run.data.metrics) == lost


def test_a_model_that_cannot_be_called_is_trained_and_gets_its_flow(workdir):
    class NoCall(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.rnn(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    model = NoCall()
    model.rnn = sum_rnn(0.5, name="rnn")
    model.compile(keras.optimizers.SGD(0.0))
    with pytest.warns(UserWarning, match="could not record"):
        logged = trained(model, [kg.MlflowCallback(X, Y)])
    assert logged["loss"] == [(step, 2 - 0.5**5) for step in range(4)]
    assert "flow.png" in logged.files and "reach" in logged.run.data.tags["missed"]


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((8, 6, 3)), {}, "Argument `x` has shapes"),
        (X, {"source": "nothing"}, "`source`"),
        (X, {"positon": 3}, "Unknown arguments"),
    ],
    ids=["x", "source", "misspelt"],
)
def test_wrong_examples_and_options_fail_before_a_step(x, options, message, workdir):
    model = halving_model(keras.Input((6, 1)))
    with pytest.raises(ValueError, match=message):
        trained(model, [kg.MlflowCallback(x, **options)])
    assert int(model.optimizer.iterations) == 0
    client = store.connect(store.default_uri())
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    assert {run.info.status for run in client.search_runs(experiments)} <= {"FAILED"}
