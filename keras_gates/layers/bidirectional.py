"""Both directions of a recurrent layer."""

from typing import Any

import keras
from keras import ops, tree

from keras_gates.engines import dispatch
from keras_gates.engines.choice import Choice, checked_engine
from keras_gates.errors import InputError
from keras_gates.framework import private
from keras_gates.framework.private import Tensor
from keras_gates.framework.saving import register
from keras_gates.layers.base import Recurrent, mask_for
from keras_gates.layers.checks import check_sequences

_MERGES = {
    "concat": lambda a, b: ops.concatenate([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "ave": lambda a, b: (a + b) / 2,
    "mul": lambda a, b: a * b,
}


@register
class Bidirectional(keras.layers.Bidirectional):
    """`keras.layers.Bidirectional` that passes its mask on, and fuses stock layers too.

    Args:
        engine: for both directions, as in `RNN`. With "auto" each keeps its own.
    """

    def __init__(
        self,
        layer: keras.Layer,
        merge_mode: str | None = "concat",
        weights: Any = None,
        backward_layer: keras.Layer | None = None,
        *,
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, merge_mode, weights, backward_layer, **kwargs)
        self.engine = checked_engine(engine)
        self.supports_masking = True
        for direction in self._directions():
            if not isinstance(direction, Recurrent) and dispatch.attach(direction):
                direction.supports_masking = True
            if engine != "auto":
                direction.engine = engine

    def _directions(self) -> list[Any]:
        both = (self.forward_layer, self.backward_layer)
        return [layer for layer in both if isinstance(layer, keras.layers.RNN)]

    @property
    def last_engine(self) -> Choice | None:
        """The portable engine if either direction took it."""
        engines = [getattr(layer, "last_engine", None) for layer in self._directions()]
        return max(filter(None, engines), key=lambda e: e.name == "portable", default=None)

    def call(
        self,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: bool | None = None,
    ) -> Any:
        mask = mask_for(sequences, mask)
        for direction in self._directions():
            check_sequences(direction, sequences, mask)
        results = []
        directions = self.forward_layer, self.backward_layer
        for layer, state in zip(directions, self._split(initial_state), strict=True):
            options = {"training": training} if private.takes_training(layer) else {}
            options |= {"mask": mask} if private.takes_mask(layer) else {}
            result = layer(sequences, initial_state=state, **options)
            results.append(result if self.return_state else [result])
        (forward, *forward_states), (backward, *backward_states) = results
        outputs = self._merged(forward, backward)
        if self.return_state:
            return *outputs, *forward_states, *backward_states
        return outputs if self.merge_mode is None else outputs[0]

    def _split(self, initial_state: Any) -> tuple[Any, Any]:
        """Each direction's own parts. Keras halves them, which fails for an LSTM beside a GRU."""
        if initial_state is None:
            return None, None
        counts = [len(layer.state_size) for layer in self._directions()]
        first = len(initial_state) // 2
        if len(counts) == 2:
            first = counts[0]
            if len(initial_state) != sum(counts):
                raise InputError(
                    f'Layer "{self.name}" needs an `initial_state` of {sum(counts)} parts: the '
                    f"forward layer's, then the backward layer's. Received {len(initial_state)}."
                )
        return initial_state[:first], initial_state[first:]

    def _merged(self, forward: Tensor, backward: Tensor) -> tuple[Tensor, ...]:
        forward, backward = (ops.cast(y, self.compute_dtype) for y in (forward, backward))
        if self.return_sequences:
            backward = ops.flip(backward, axis=1)
        if self.merge_mode is None:
            return forward, backward
        if self.merge_mode != "concat" and forward.shape[-1] != backward.shape[-1]:
            raise InputError(
                f'Layer "{self.name}" has merge_mode="{self.merge_mode}", which needs the same '
                f"number of units both ways. Received {forward.shape[-1]} and "
                f'{backward.shape[-1]}. Use merge_mode="concat".'
            )
        return (_MERGES[self.merge_mode](forward, backward),)

    def compute_mask(self, _: Any, mask: Any) -> Any:
        mask = tree.flatten(mask)[0] if self.return_sequences else None
        masks = [mask] if self.merge_mode else [mask, mask]
        if self.return_state:
            masks += [None] * sum(len(layer.state_size) for layer in self._directions())
        return masks if len(masks) > 1 else mask

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"engine": self.engine}
