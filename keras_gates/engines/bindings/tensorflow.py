"""Routines as a TensorFlow function that can be differentiated any number of times."""

import itertools
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_gates.compiler.cpu.runtime import memory
from keras_gates.compiler.cpu.runtime.routine import Arithmetic, Routine, Sizes, run
from keras_gates.engines.bindings import Function
from keras_gates.framework import private
from keras_gates.framework.private import Tensor

Gradient = Callable[..., list[Tensor | None]]

_TENSORS = Arithmetic(
    maximum=lambda a, b: tf.maximum(_int64(a), _int64(b)),
    where=lambda holds, a, b: tf.where(holds, _int64(a), _int64(b)),
    isqrt=lambda n: _int64(tf.sqrt(tf.cast(n, tf.float64) + 0.5)),
)


def thread_limit() -> int:
    limit = tf.config.threading.get_intra_op_parallelism_threads()
    return limit or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)


def objection(primals: list[Tensor], training: bool) -> str | None:
    """Only graphs that are known to stay in this process get the kernels."""
    if tf.executing_eagerly():
        return None
    if private.tracing_for_xla():
        return "the call is being compiled by XLA"
    tracer = private.tracer()
    if tracer == "export":
        return "the model is being exported"
    if tracer == "keras" or training or private.on_tape(primals):
        return None
    return (
        "an inference graph traced outside `predict` and `evaluate` may be exported, "
        "so it holds only TensorFlow's own ops"
    )


def apply(function: Function, primals: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
    # What a tape follows now is a hint at which gradients will be asked for.
    taped = tuple(private.on_tape([primal]) for primal in primals)
    keep = any(taped)
    wanted = taped if keep else (True,) * len(primals)

    @tf.custom_gradient
    def forward(*primals: Tensor) -> tuple[list[Tensor], Gradient]:
        *outputs, residuals = _call(function.forward(keep), [*primals, *fixed])

        def gradient(*cotangents: Tensor) -> list[Tensor | None]:
            kept = residuals if keep else _call(function.forward(True), [*primals, *fixed])[-1]
            arguments = [*primals], fixed, kept, [*map(tf.convert_to_tensor, cotangents)]
            found = iter(_backward(function, wanted, *arguments))
            # A tape outside a graph may want more. TensorFlow prunes this op if none does.
            rest = tuple(not (flag or tf.executing_eagerly()) for flag in wanted)
            more = iter(_backward(function, rest, *arguments) if any(rest) else [])
            return [next(found if flag else more, None) for flag in wanted]

        return outputs, gradient

    return forward(*primals)


def _backward(
    function: Function,
    wanted: tuple[bool, ...],
    primals: list[Tensor],
    fixed: list[Tensor],
    residuals: Tensor,
    cotangents: list[Tensor],
) -> list[Tensor]:
    """The wanted gradients. Their own gradient comes from redoing both passes on the reference."""

    @tf.custom_gradient
    def backward(*tensors: Tensor) -> tuple[list[Tensor], Gradient]:
        own_primals, own_cotangents = [*tensors[: len(primals)]], [*tensors[len(primals) :]]

        def gradient(*seeds: Tensor) -> list[Tensor | None]:
            with private.apart_from_forward_mode():
                with tf.GradientTape() as outer:
                    outer.watch(tensors)
                    with tf.GradientTape() as inner:
                        inner.watch(own_primals)
                        score = _dot(function.reference(own_primals, fixed), own_cotangents)
                    sources = [*itertools.compress(own_primals, wanted)]
                    first = inner.gradient(score, sources, unconnected_gradients="zero")
                    score = _dot(first, [*seeds])
                return outer.gradient(score, [*tensors], unconnected_gradients="zero")

        inputs = [*own_primals, *fixed, residuals, *own_cotangents]
        return _call(function.backward(wanted), inputs), gradient

    return backward(*primals, *cotangents)


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(tf.multiply(a, b)) for a, b in zip(left, right, strict=True)])


def _call(routine: Routine, inputs: list[Tensor]) -> list[Tensor]:
    if tf.executing_eagerly():
        return [*map(_adopt, run(routine, [*map(np.asarray, inputs)]))]
    private.forbid_saving(
        "It was traced for training, and holds keras-gates' fused engine, which can't be "
        "saved. Export with `model.export`, pass the `tf.function` itself rather than a "
        'concrete one, or build the layer with engine="portable".'
    )
    shapes = routine.result_shapes([*map(_sizes, inputs)], _TENSORS)
    dtypes = [inputs[0].dtype] * len(shapes)
    results = tf.numpy_function(lambda *a: run(routine, a), inputs, dtypes, stateful=False)
    results = tf.nest.flatten(results)
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape([size if isinstance(size, int) else None for size in shape])
    return results


def _adopt(array: np.ndarray) -> Tensor:
    """The array as a tensor, without a copy."""
    if array.size and array.ctypes.data % memory.ALIGNMENT == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)


def _sizes(tensor: Tensor) -> Sizes:
    return tuple(
        tf.shape(tensor, tf.int64)[axis] if size is None else size
        for axis, size in enumerate(tensor.shape)
    )


def _int64(size: int | Tensor) -> Tensor:
    return tf.cast(size, tf.int64)
