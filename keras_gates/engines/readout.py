"""A cell's `readout`, applied to all steps at once after either engine has run."""

from typing import Any

from keras import ops

from keras_gates.engines.portable import without_padding
from keras_gates.engines.scan import Result, Scan
from keras_gates.framework.private import Tensor


def read_out(cell: Any, scan: Scan, result: Result) -> Result:
    if getattr(cell, "readout", None) is None:
        return result
    last, outputs, states = result
    x, shown = _shown_inputs(scan)
    if not scan.sequences:
        outputs, x, shown = last[:, None], x[:, -1:], None if shown is None else shown[:, -1:]
    outputs = cell.readout(outputs, x)
    if outputs.shape[-1] != cell.output_size:
        raise ValueError(
            f"{type(cell).__name__}.readout returns a width of {outputs.shape[-1]}. "
            "Set `self.output_size` to that in the cell's constructor."
        )
    if shown is not None:
        outputs = ops.where(shown[..., None], outputs, ops.zeros_like(outputs))
    return outputs[:, -1], outputs, states


def _shown_inputs(scan: Scan) -> tuple[Tensor, Tensor | None]:
    """At each step of the output: the input of the step that is shown there, and whether one is."""
    x, mask = without_padding(scan), scan.mask
    if scan.reverse:
        x, mask = ops.flip(x, 1), None if mask is None else ops.flip(mask, 1)
    if mask is None or scan.zero_masked:
        return x, mask
    real, length = ops.cast(mask, "int32"), ops.shape(mask)[1]
    real_first = ops.argsort(ops.arange(length) + (1 - real) * length, axis=1)
    seen = ops.cumsum(real, axis=1)
    latest = ops.take_along_axis(real_first, ops.maximum(seen - 1, 0), axis=1)
    return ops.take_along_axis(x, latest[..., None], axis=1), seen > 0
