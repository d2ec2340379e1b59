"""Letting go of a mask."""

from typing import Any

import keras

from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


@register
class DropMask(keras.Layer):
    """Passes its input on without its mask, for a loss such as CTC that is not taken by step."""

    def call(self, inputs: Tensor) -> Tensor:
        return keras.ops.copy(inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
