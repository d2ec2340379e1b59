"""On JAX and PyTorch every scenario gives what it gives on TensorFlow, without it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def run(backend, *arguments, folder=ROOT):
    environment = os.environ | {"KERAS_BACKEND": backend}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)


def results(backend, folder):
    done = run(backend, Path(__file__).with_name("run_scenarios.py"), folder=folder)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def on_tensorflow(tmp_path_factory):
    return results("tensorflow", tmp_path_factory.mktemp("tensorflow"))


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_results_are_those_of_tensorflow(backend, on_tensorflow, tmp_path):
    found = results(backend, tmp_path)
    assert list(found) == list(on_tensorflow)
    for name, expected in on_tensorflow.items():
        for ours, theirs in zip(found[name], expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5, err_msg=name)


def test_the_gpu_benchmark_can_be_rehearsed():
    done = run("torch", "-m", "benchmarks.gpu", "GRU", "LRU", "--rehearse")
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line.count("×") for line in done.stdout.splitlines()[-2:]] == [4, 3]
