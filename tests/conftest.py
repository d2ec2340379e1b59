"""Tests are stricter than users: warnings fail them, and so does any way out of this machine."""

import contextlib
import gc
import ipaddress
import os
import signal
import socket
import sqlite3
import tempfile
from pathlib import Path

import hypothesis
import pytest

_scratch = tempfile.TemporaryDirectory(prefix="keras-gates-tests-")
os.environ |= {
    "KERAS_BACKEND": "tensorflow",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin, on the other worker's core
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TFDS_DATA_DIR": _scratch.name,
}
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(name, None)

# A shell's background job inherits an ignored Ctrl-C, and would pass that on to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Tracing a graph or drawing a figure makes many objects that last. By default, every 700 start a
# search for garbage.
gc.set_threshold(50_000)

# These start first, so that the workers end on short files, and together.
SLOWEST = (
    "test_docs.py",
    "cli/test_command.py",
    "study/test_distribution.py",
    "backends/test_backends.py",
    "test_experiments.py",
    "reach/test_remedies.py",
    "tracking/test_callback.py",
    "study/test_resuming.py",
    "study/test_identity.py",
    "study/test_training.py",
)


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_unconfigure():
    _scratch.cleanup()


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_frozen():
    """The libraries, and graphs that TensorFlow never frees, would make each collection slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def stores_migrated_once():
    """MLflow's migrations take a second, so a new SQLite store starts as a copy of the first."""
    from mlflow.store.db import utils

    migrate = utils._initialize_tables

    def initialize(engine):
        with contextlib.closing(engine.raw_connection()) as pooled:
            store = pooled.driver_connection
            if has_tables(store):  # an older version's
                migrate(engine)
            elif has_tables(first):
                first.backup(store)
            else:
                migrate(engine)
                store.backup(first)

    def has_tables(connection):
        return bool(connection.execute("SELECT name FROM sqlite_master").fetchall())

    with (
        contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as first,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(utils, "_initialize_tables", initialize)
        yield


@pytest.fixture(autouse=True, scope="session")
def loopback_only():
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "localhost" and not ipaddress.ip_address(host).is_loopback:
            raise AssertionError(f"A test tried to reach {host}.")
        return resolve(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Memory that the kernels read unwritten gives NaN."""
    from keras_gates.compiler.cpu.runtime import memory

    empty = memory.empty

    def poisoned(shape, dtype):
        (array := empty(shape, dtype)).reshape(-1).view("uint8").fill(255)
        return array

    monkeypatch.setattr(memory, "empty", poisoned)


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """A fresh working directory, and so a fresh MLflow store."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(workdir, capfd):
    """Runs `keras-gates` in this process, which has TensorFlow loaded already."""
    from keras_gates.cli.main import main

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("KERAS_GATES_DATA"):
        pytest.skip("KERAS_GATES_DATA is not set")
    return Path(os.environ["KERAS_GATES_DATA"])
