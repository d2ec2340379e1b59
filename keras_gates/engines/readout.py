"""A cell's `readout`, applied to all steps at once after an engine has run."""

import dataclasses
import inspect
from collections.abc import Callable

from keras_gates.cells.recurrence import Recurrence
from keras_gates.cells.single_steps import is_known_stepwise
from keras_gates.engines import masks
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.errors import InputError
from keras_gates.framework.private import Tensor

Readout = Callable[..., Tensor]


def with_readout(
    run: Callable[[Scan], ScanOutputs], recurrence: Recurrence | None, scan: Scan
) -> ScanOutputs:
    """Run an engine, and then the readout if there is one."""
    if recurrence is None or (readout := recurrence.member("readout")) is None:
        return run(scan)
    cell = recurrence.cell
    if is_known_stepwise(cell):
        apply = _step_by_step
    else:
        apply, scan = _across_steps, dataclasses.replace(scan, sequences=True)
    last, outputs, states = run(scan)
    x, mask = (masks.in_running_order(scan, t) for t in (masks.without_padding(scan), scan.mask))
    outputs = apply(readout, scan, outputs if scan.sequences else last[:, None], x, mask)
    if outputs.shape[-1] != cell.output_size:
        raise InputError(
            f"{type(cell).__name__}.readout returns a width of {outputs.shape[-1]}. "
            "Set `self.output_size` to that in the cell's constructor."
        )
    return outputs[:, -1], outputs, states


def _step_by_step(
    readout: Readout, scan: Scan, outputs: Tensor, x: Tensor, mask: Tensor | None
) -> Tensor:
    """Only the steps that are wanted, each beside the input of the step that it shows."""
    if mask is not None and not scan.zero_masked:
        x, mask = masks.latest(x, mask)
    if not scan.sequences:
        x, mask = x[:, -1:], None if mask is None else mask[:, -1:]
    outputs = readout(outputs, x)
    return outputs if mask is None else masks.zeroed(outputs, mask)


def _across_steps(
    readout: Readout, scan: Scan, outputs: Tensor, x: Tensor, mask: Tensor | None
) -> Tensor:
    """The readout sees the real steps side by side and then zeros, wherever the padding lies."""
    if mask is None:
        return readout(outputs, x)
    order = masks.real_first(mask)
    real = masks.at_steps(mask, order)
    options = {"mask": real} if "mask" in inspect.signature(readout).parameters else {}
    found = readout(
        *(masks.zeroed(masks.at_steps(t, order), real) for t in (outputs, x)), **options
    )
    steps, seen = masks.among_real_steps(mask)
    return masks.zeroed(masks.at_steps(found, steps), mask if scan.zero_masked else seen)
