"""Finds a cell's gates and activations in the graph of its `update`, so that no cell lists them."""

import dataclasses

import tensorflow as tf

from keras_gates.framework.private import Tensor

_NONLINEAR = {
    "Elu",
    "LeakyRelu",
    "Relu",
    "Relu6",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
}


@dataclasses.dataclass(frozen=True)
class Activation:
    value: Tensor
    slope: Tensor
    is_gate: bool  # between 0 and 1, and scaling something else


def activations(parts: dict[str, Tensor]) -> dict[str, Activation]:
    """By gate name, the first nonlinearity that the gate's input part goes through."""
    found = {}
    for name, part in parts.items():
        if (op := _first_nonlinearity(part)) is not None:
            value, squashed = op.outputs[0], op.type == "Sigmoid"
            if op.type == "Relu6" and [user.type for user in value.consumers()] == ["RealDiv"]:
                value, squashed = value.consumers()[0].outputs[0], True  # a hard sigmoid
            scales = any(user.type == "Mul" for user in value.consumers())
            found[name] = (value, part if op.type == "Relu6" else op.inputs[0], squashed and scales)
    return {
        name: Activation(value, tf.abs(tf.gradients(value, argument)[0]), is_gate)
        for name, (value, argument, is_gate) in found.items()
    }


def _first_nonlinearity(part: Tensor) -> tf.Operation | None:
    queue = list(part.consumers())
    for op in queue:  # breadth first; the queue grows as it is read
        if op.type in _NONLINEAR:
            return op
        if op.type in ("AddV2", "Sub", "Identity"):
            queue += op.outputs[0].consumers()
    return None
