"""How much the forward pass keeps for the backward pass."""

import dataclasses

import numpy as np

from keras_gates.compiler.cpu.program import Program
from keras_gates.compiler.cpu.runtime.routine import Arithmetic, Size, Sizes

# Past this, only the carry is kept, at the start of each segment, and the segments are run again.
RECORD_BYTES = 512 << 20
SEGMENT_BYTES = 16 << 20
_SHORTEST_SEGMENT = 16


@dataclasses.dataclass(frozen=True)
class ResidualLayout:
    """`shape` is (steps or segments, batch, width)."""

    is_segmented: Size
    segment_steps: Size
    shape: Sizes


def residual_layout(
    program: Program, batch: Size, length: Size, sizes: Arithmetic
) -> ResidualLayout:
    """A matrix state is never kept for each step: it would outweigh the rest many times over."""
    itemsize = np.dtype(program.step.dtype).itemsize
    step_bytes = sizes.maximum(batch * program.record.width * itemsize, 1)
    if program.has_matrix_state:
        is_segmented, fewest = length > 0, _SHORTEST_SEGMENT
    else:
        is_segmented, fewest = length * step_bytes > RECORD_BYTES, SEGMENT_BYTES // step_bytes
    steps = sizes.maximum(sizes.maximum(sizes.isqrt(length), fewest), 1)
    rows = sizes.where(is_segmented, (length + steps - 1) // steps, length)
    width = sizes.where(is_segmented, program.carry.width, program.record.width)
    return ResidualLayout(is_segmented, steps, (rows, batch, width))
