"""Routines as a TensorFlow function that can be differentiated any number of times."""

import functools
import itertools
import os
from collections.abc import Callable

import tensorflow as tf

from keras_gates.compiler.cpu.runtime.routine import Routine
from keras_gates.engines.bindings import Function, tensorflow_calls
from keras_gates.framework import private
from keras_gates.framework.private import Tensor
from keras_gates.framework.shapes import is_sized_by_values

Gradient = Callable[..., list[Tensor | None]]


def thread_limit() -> int:
    limit = tf.config.threading.get_intra_op_parallelism_threads()
    return limit or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)


def objection(primals: list[Tensor], training: bool) -> str | None:
    """Only graphs that are known to stay in this process get the kernels."""
    if tf.executing_eagerly():
        return None
    if private.tracing_for_xla():
        if not tensorflow_calls.IS_NATIVE:
            return "the call is being compiled by XLA, which takes no plug-ins on Windows"
        if is_sized_by_values(primals):
            return "the input's shape depends on values, which XLA allows only for its own ops"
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
    # Asked now, since a gradient's graph doesn't always know that XLA will compile it.
    call = functools.partial(tensorflow_calls.call, for_xla=private.tracing_for_xla())

    @_with_gradient
    def forward(*primals: Tensor) -> tuple[list[Tensor], Gradient]:
        *outputs, residuals = call(function.forward(keep), [*primals, *fixed])

        def gradient(*cotangents: Tensor) -> list[Tensor | None]:
            kept = residuals if keep else call(function.forward(True), [*primals, *fixed])[-1]
            arguments = [*primals], fixed, kept, [*map(tf.convert_to_tensor, cotangents)]
            found = iter(_backward(call, function, wanted, *arguments))
            # A tape outside a graph may want more. TensorFlow prunes this op if none does.
            rest = tuple(not (flag or tf.executing_eagerly()) for flag in wanted)
            more = iter(_backward(call, function, rest, *arguments) if any(rest) else [])
            return [next(found if flag else more, None) for flag in wanted]

        return outputs, gradient

    return forward(*primals)


def _backward(
    call: Callable[[Routine, list[Tensor]], list[Tensor]],
    function: Function,
    wanted: tuple[bool, ...],
    primals: list[Tensor],
    fixed: list[Tensor],
    residuals: Tensor,
    cotangents: list[Tensor],
) -> list[Tensor]:
    """The wanted gradients. Their own gradient comes from redoing both passes on the reference."""

    @_with_gradient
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
        return call(function.backward(wanted), inputs), gradient

    return backward(*primals, *cotangents)


def _with_gradient(function: Callable[..., tuple[list[Tensor], Gradient]]) -> Gradient:
    """`tf.custom_gradient`, which costs an eager op for each result even if nothing records."""
    if tf.executing_eagerly() and not private.is_recording():
        return lambda *tensors: function(*tensors)[0]
    return tf.custom_gradient(function)


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(tf.multiply(a, b)) for a, b in zip(left, right, strict=True)])
