"""What each of our recurrent layers adds to its stock namesake."""

from typing import Any

import keras
from keras import ops, tree

from keras_gates.engines import dispatch
from keras_gates.engines.choice import Choice, checked_engine
from keras_gates.framework import private
from keras_gates.framework.private import Tensor
from keras_gates.layers.checks import check_sequences, checked_states


class Recurrent(keras.layers.RNN):
    """Adds the choice of engine, checks of the arguments, and a mask that is passed on."""

    last_engine: Choice | None = None

    def __init__(self, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.engine = checked_engine(engine)
        self.supports_masking = True

    def call(
        self,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
    ) -> Any:
        mask = mask_for(sequences, mask)
        check_sequences(self, sequences, mask)
        if initial_state is not None:
            initial_state = checked_states(self, sequences, initial_state)
        try:
            return super().call(sequences, initial_state, mask, training)
        finally:  # also after an exception, or the next batch would meet this one's masks
            private.clear_dropout_masks(self)

    inner_loop = dispatch.inner_loop

    def compute_mask(self, _: Any, mask: Any) -> Any:
        mask = tree.flatten(mask)[0] if self.return_sequences else None
        if mask is not None and self.go_backwards:  # as the outputs are
            mask = ops.flip(mask, axis=1)
        return [mask] + [None] * len(self.state_size) if self.return_state else mask

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"engine": self.engine}


def mask_for(sequences: Tensor, mask: Any) -> Tensor | None:
    """Keras doesn't pass a sequence's mask to a layer that is also given an initial state."""
    mask = tree.flatten(mask)[0]
    return private.attached_mask(sequences) if mask is None else mask
