"""Small mask-aware layers that join recurrent ones into the models of `keras_gates.models`."""

from typing import Any

import keras
from keras import ops

from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register


@register
class SumFeatures(keras.Layer):
    """From (batch, time, features, width), the sum of each token's features' embeddings."""

    def call(self, embedded: Tensor) -> Tensor:
        return ops.sum(embedded, axis=2)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None if previous_mask is None else previous_mask[:, :, 0]


@register
class Condition(keras.Layer):
    """From [sequences, vector], the sequences with the vector beside every step."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        sequences, vector = inputs
        return ops.concatenate(
            [sequences, ops.zeros_like(sequences[..., :1]) + vector[:, None]], -1
        )

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask and previous_mask[0]


@register
class MaxOverTime(keras.Layer):
    """Each unit's largest value over the real steps, or 0 if there are none."""

    def call(self, sequences: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return ops.max(sequences, axis=1)
        largest = ops.max(ops.where(mask[..., None], sequences, -float("inf")), axis=1)
        return ops.where(ops.any(mask, axis=1, keepdims=True), largest, 0)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


@register
class LastStep(keras.Layer):
    """The last real step. With `both_ways`, the second half of the units is read at the first."""

    def __init__(self, both_ways: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.both_ways = both_ways

    def call(self, sequences: Tensor, mask: Tensor | None = None) -> Tensor:
        real = ops.cast(ops.ones_like(sequences[..., 0]) if mask is None else mask, "int32")
        first, last = ops.argmax(real, axis=1), ops.argmax(ops.cumsum(real, axis=1), axis=1)
        halves = ops.split(sequences, 2, axis=-1) if self.both_ways else [sequences]
        steps = [
            ops.take_along_axis(half, at[:, None, None], axis=1)[:, 0]
            for half, at in zip(halves, (last, first), strict=False)
        ]
        return ops.concatenate(steps, axis=-1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], input_shape[2]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None
