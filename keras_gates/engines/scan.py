"""What an engine is asked to do, and what it answers."""

import dataclasses
from typing import Any

from keras_gates.framework.private import Tensor

# As Keras' `inner_loop` returns it: the last output, all outputs, the final states.
ScanOutputs = tuple[Tensor, Tensor, Any]


@dataclasses.dataclass(frozen=True)
class Scan:
    """One cell's pass over a batch of sequences.

    Attributes:
        x: (batch, time, features).
        states: the parts of the initial state.
        mask: (batch, time), false at the steps to skip.
        reverse: run from the last step to the first. The outputs stay in that order.
        sequences: whether every step's output is wanted.
        zero_masked: masked steps show zeros, rather than the previous output.
        cuts: (batch, time), true at the steps that pass no gradient back to the state they read.
        probe: zeros of shape (batch, time, parts + 1), through whose "gradient" hooks receive the
            norm of each state part's gradient, and of the step's share of the recurrent kernel's.
    """

    x: Tensor
    states: list[Tensor]
    mask: Tensor | None
    reverse: bool
    sequences: bool
    zero_masked: bool
    unroll: bool = False
    training: bool = False
    cuts: Tensor | None = None
    probe: Tensor | None = None

    @property
    def is_stepwise(self) -> bool:
        """Whether hooks or truncation act on each step's state."""
        return self.probe is not None or self.cuts is not None
