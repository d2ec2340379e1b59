"""On random graphs, the kernels, the interpreter and finite differences agree."""

import dataclasses
import os

import numpy as np
import pytest
import random_steps

from keras_gates.compiler.cpu import planner, residuals
from keras_gates.compiler.cpu.codegen import target
from keras_gates.compiler.cpu.routines import BackwardRoutine, ForwardRoutine
from keras_gates.compiler.cpu.runtime import routine
from keras_gates.compiler.cpu.signature import Operands, Signature

GRAPHS = int(os.environ.get("KERAS_GATES_RANDOM_GRAPHS", 40))


@pytest.fixture(autouse=True)
def small_work_is_split(monkeypatch, poisoned_memory):
    """Over threads and into chunks."""
    monkeypatch.setattr(planner, "_THREAD_COST", 1)
    monkeypatch.setattr(planner, "_CHUNK_ENTRIES", 7)
    monkeypatch.setattr(residuals, "_SHORTEST_SEGMENT", 1)


def draw(seed, dtype):
    rng = np.random.default_rng(seed)
    step = random_steps.random_step(rng, dtype)
    reverse, sequences, hold, has_mask = (rng.random(4) < 0.5).tolist()
    threads, batch, length = rng.integers(1, [4, 8, 8]).tolist()
    signature = Signature(step, target.host(), threads, reverse, sequences, hold, has_mask=has_mask)

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    given = Operands(
        x=normal(batch, length, step.features),
        states=[normal(batch, state.size) for state in step.states],
        weights=[normal(*shape) * shape[0] ** -0.5 for shape in step.weights],
        probe=None,
        constants=normal(1),
        dropout=[normal(batch, step.features)],
        mask=rng.random((batch, length)) < 0.7 if has_mask else None,
        cuts=None,
    )
    return signature, given, normal


def assert_close(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()))


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_kernels_interpreter_and_finite_differences_agree(seed, monkeypatch):
    dtype, tolerance = ("float32", 2e-4) if seed % 4 == 0 else ("float64", 1e-10)
    if seed % 3 == 0:
        monkeypatch.setattr(residuals, "RECORD_BYTES", 0)
        monkeypatch.setattr(residuals, "SEGMENT_BYTES", 0)
    signature, given, normal = draw(seed, dtype)
    inputs = [*given.primals, *given.fixed]
    *outputs, kept = routine.run(ForwardRoutine(signature, True), inputs)
    assert_close(outputs, random_steps.forward(signature, given), tolerance)

    seeds, everything = [normal(*output.shape) for output in outputs], (True,) * len(given.primals)
    found = routine.run(BackwardRoutine(signature, everything), [*inputs, kept, *seeds])
    assert_close(found, random_steps.backward(signature, given, *seeds), tolerance)

    exact = dataclasses.replace(
        signature, step=dataclasses.replace(signature.step, dtype="float64")
    )
    direction = [normal(*primal.shape).astype(float) for primal in given.primals]

    def score(size):
        moved = [p + size * d for p, d in zip(given.primals, direction, strict=True)]
        results = random_steps.forward(exact, given.with_primals(moved))
        return sum(map(np.vdot, results, seeds))

    slope = (score(1e-7) - score(-1e-7)) / 2e-7
    error = max(10 * tolerance, 1e-5)
    assert sum(map(np.vdot, found, direction)) == pytest.approx(slope, rel=error, abs=error)
