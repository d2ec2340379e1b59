"""A layer's loop compiled by XLA, inside a TensorFlow graph that isn't.

A loop's recorded steps can't leave an XLA computation. So the backward pass is one of its own,
which runs the forward pass again. It runs the step's graph, which holds nothing random.
"""

import dataclasses
from collections.abc import Callable

import keras

from keras_gates.engines import bindings
from keras_gates.engines.interpreted import Interpreted
from keras_gates.engines.masks import without_padding
from keras_gates.engines.request import Request
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework import backends, private
from keras_gates.framework.private import Tensor

HOW = "compiled by XLA"

FlatFunction = Callable[..., list[Tensor]]


def objection(request: Request, scan: Scan) -> str | None:
    if keras.backend.backend() != "tensorflow" or backends.is_eager() or private.tracing_for_xla():
        return "the call is not in a plain TensorFlow graph"
    if scan.x.shape[1] is None:
        return "XLA would compile anew for each length"
    return request.objection_to_accelerating(scan) or bindings.objection(
        request.operands(scan).primals, scan.training
    )


def run(request: Request, scan: Scan) -> ScanOutputs:
    """The input's products stay outside. All else that needs a gradient goes in as an argument."""
    step, operands = request.recording.step, request.operands(scan)
    hoisted = Interpreted(step, operands).hoisted(without_padding(scan))
    gates, given = len(request.recurrence.gates), dataclasses.replace(operands, x=hoisted)

    def pure(*primals: Tensor) -> list[Tensor]:
        own = given.with_primals(primals)
        own_scan = dataclasses.replace(scan, states=list(own.states), probe=own.probe)
        last, outputs, states = Interpreted(step, own).loop(own.x, own_scan, gates)
        return [outputs if scan.sequences else last, *states]

    outputs, *states = _with_gradient(pure, compiled_orders=2)(*given.primals)
    return outputs[:, -1] if scan.sequences else outputs, outputs, states


def _with_gradient(function: FlatFunction, compiled_orders: int) -> FlatFunction:
    """XLA can't differentiate a loop twice, so later orders are plain TensorFlow."""
    import tensorflow as tf

    if not compiled_orders:
        return function
    compiled = tf.function(function, jit_compile=True, autograph=False)

    @tf.custom_gradient
    def call(*inputs: Tensor) -> tuple[list[Tensor], FlatFunction]:
        def pull_back(*tensors: Tensor) -> list[Tensor]:
            primals, seeds = tensors[: len(inputs)], tensors[len(inputs) :]
            with tf.GradientTape() as tape:
                tape.watch(primals)
                results = function(*primals)
            return list(tape.gradient(results, primals, list(seeds), unconnected_gradients="zero"))

        def gradient(*seeds: Tensor) -> list[Tensor]:
            dense = map(tf.convert_to_tensor, seeds)
            return _with_gradient(pull_back, compiled_orders - 1)(*inputs, *dense)

        return compiled(*map(tf.stop_gradient, inputs)), gradient

    return call
