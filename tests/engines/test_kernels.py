"""The kernels' arithmetic, on each instruction set."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from keras import ops
from support import assert_close, each_cell, normal, outputs_and_gradients, twins

import keras_gates as kg
from keras_gates.cells.recurrence import Recurrence
from keras_gates.compiler.cpu.codegen import jit, target
from keras_gates.compiler.cpu.kernels import backward, forward, matmul, moves
from keras_gates.compiler.cpu.program import LoweredBackward, LoweredForward, Program
from keras_gates.compiler.cpu.runtime import queue
from keras_gates.engines.trace.steps import traced

HOST = target.host()
X86 = {
    "avx512": ("x86-64-v4", "+avx512f"),
    "avx2": ("haswell", "+avx2,+fma"),
    "sse2": ("x86-64", "+sse2"),
}


def apply(function, values, dtype):
    """function(values) and its slope, through a cell that does nothing else."""

    class Applying(kg.Cell):
        recurrent = False

        def update(self, x, r, state, w):
            return function(state.h)

    layer = kg.RNN(Applying(len(values), dtype=dtype), engine="fused", dtype=dtype)
    state = tf.constant(np.array([values], dtype))
    with tf.GradientTape() as tape:
        tape.watch(state)
        y = layer(np.zeros((1, 1, 1)), initial_state=[state])
    return y[0].numpy(), tape.gradient(y, state)[0].numpy()


WIDE = np.concatenate([-np.geomspace(80, 1e-20, 200), np.geomspace(1e-20, 80, 200)])
POSITIVE = np.geomspace(1e-30, 1e30, 300)
expit = scipy.special.expit


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "truth", "slope", "values"),
    [
        (ops.sigmoid, expit, lambda x: expit(x) * expit(-x), WIDE),
        (ops.tanh, np.tanh, lambda x: np.cosh(x) ** -2, WIDE / 2),
        (ops.exp, np.exp, np.exp, WIDE),
        (ops.expm1, np.expm1, np.exp, WIDE),
        (ops.softplus, lambda x: np.logaddexp(0, x), expit, WIDE),
        (ops.log, np.log, np.reciprocal, POSITIVE),
        (ops.log1p, np.log1p, lambda x: 1 / (1 + x), POSITIVE),
        (ops.sqrt, np.sqrt, lambda x: 0.5 / np.sqrt(x), POSITIVE),
    ],
    ids=lambda case: getattr(case, "__name__", ""),
)
def test_relative_error_in_the_tails(function, truth, slope, values, dtype):
    values = values.astype(dtype).astype(float)
    found = apply(function, values, dtype)
    np.testing.assert_allclose(found, [truth(values), slope(values)], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "function",
    [ops.sigmoid, ops.tanh, ops.exp, ops.expm1, ops.softplus, ops.log, ops.log1p, ops.relu],
)
def test_special_values_are_those_of_tensorflow(function):
    values = np.array([np.nan, np.inf, -np.inf, 0, -1, 1e30, -1e30, 88.5, 89, -200], "float32")
    np.testing.assert_allclose(apply(function, values, "float32")[0], function(values), rtol=1e-6)


@each_cell
@pytest.mark.parametrize("name", X86)
def test_each_instruction_set(name, cell, monkeypatch):
    cpu, features = X86[name]
    if not set(features.split(",")) <= set(HOST.features.split(",")):
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setattr(target, "host", lambda: target.Target(HOST.triple, cpu, features))
    for batch, units in ((1, 70), (2, 37), (13, 21)):
        x, mask = normal(batch, 6, 5), normal(batch, 6) > -0.8
        ours, stock = twins(cell, x.shape, units, return_sequences=True)
        stock.supports_masking = True
        assert_close(*(outputs_and_gradients(layer, x, mask=mask) for layer in (ours, stock)))


@each_cell
def test_kernels_compile_for_aarch64(cell):
    one = getattr(kg, f"{cell}Cell")(4)
    one.build((1, 3))
    arm = target.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    program = Program(traced(Recurrence.of(one, type(one))).step, arm.lanes("float32"))
    kernels = {"fpcr": [forward.emit_forward(LoweredForward(program, True), arm)]}
    kernels["fpcr"].append(backward.emit_backward(LoweredBackward(program), arm))
    kernels["fmla"] = [matmul.emit_matmul(arm, "float32")]
    kernels["str"] = [moves.emit_pack(arm, "float32"), moves.emit_copy(arm, "float32")]
    kernels["keras_gates_yield"] = [queue.emit_lead(arm), queue.emit_serve(arm)]
    for instruction, codes in kernels.items():
        for code in codes:
            module, machine = jit.optimised(code)
            assert instruction in machine.emit_assembly(module).lower()


def test_the_callers_denormals_survive():
    layer, tiny = kg.LSTM(4, engine="fused"), np.float64(1e-300)
    outputs_and_gradients(layer, normal(2, 3, 2))
    assert tiny * 1e-10 > 0


def test_a_changed_setting_is_not_served_the_old_kernel():
    x = normal(2, 3, 2)
    ours, stock = twins("LSTM", x.shape)
    before = ours(x)
    ours.cell.activation = stock.cell.activation = keras.activations.relu
    assert_close(ours(x), stock(x))
    assert np.abs(ours(x) - before).max() > 1e-3
