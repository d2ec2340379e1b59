"""A scan in log₂(time) rounds, for cells whose new state is an affine function of the old one.

It does several times the arithmetic of a loop, so it pays only on an accelerator.
"""

import dataclasses

from keras import ops

from keras_gates.cells.recurrence import joined
from keras_gates.compiler import analysis
from keras_gates.engines import masks
from keras_gates.engines.interpreted import Interpreted
from keras_gates.engines.request import Request
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework import private
from keras_gates.framework.private import Tensor

HOW = "as a parallel scan"


def objection(request: Request, scan: Scan) -> str | None:
    if scan.is_stepwise or not isinstance(scan.x.shape[1], int):
        return "a parallel scan needs a known length, and has no steps for hooks and truncation"
    if reason := request.objection_to_accelerating(scan):
        return reason
    if private.tracer() == "export":
        return "an export may run anywhere"
    step = request.recording.step
    if not analysis.is_affine(step) or len(step.new_states[0].shape) > 1:
        return "the new state is not a vector that is affine in the old"
    return None


def run(request: Request, scan: Scan) -> ScanOutputs:
    step, operands = request.recording.step, request.operands(scan)
    if step.dtype != "float64":  # half precision would lose a long memory
        step = dataclasses.replace(step, dtype="float32")
    graph = Interpreted(step, operands, cast=True)
    x, count = ops.cast(masks.without_padding(scan), step.dtype), len(scan.states)
    factors = [analysis.slope(new, old) for new in step.new_states for old in step.states]
    found = graph.at_every_step([*analysis.without_states(step), *factors], x)

    # As (batch, time, new part, old part, units), and without the old part.
    offsets = ops.stack(found[:count], axis=2)
    slopes = ops.reshape(ops.stack(found[count:], 2), (-1, x.shape[1], count, *offsets.shape[2:]))
    if scan.mask is not None:
        unchanged = ops.eye(count, dtype=step.dtype)[..., None]
        slopes = ops.where(scan.mask[:, :, None, None, None], slopes, unchanged)
        offsets = masks.zeroed(offsets, scan.mask)
    slopes, offsets, x = (masks.in_running_order(scan, t) for t in (slopes, offsets, x))
    start = ops.cast(ops.stack(scan.states, axis=1), step.dtype)[:, None]
    states = _states(slopes, offsets, start)

    old, new = (
        ops.unstack(t, count, 2) for t in (ops.concatenate([start, states[:, :-1]], 1), states)
    )
    known = dict(zip([*step.new_states, *step.states], [*new, *old], strict=True))
    parts = graph.at_every_step(step.outputs, x, known)
    flat = [
        ops.reshape(p, (-1, x.shape[1], n.size)) for p, n in zip(parts, step.outputs, strict=True)
    ]
    outputs = masks.as_shown(scan, ops.cast(joined(flat), scan.x.dtype))
    return outputs[:, -1], outputs, [ops.cast(part[:, -1], scan.x.dtype) for part in new]


def _states(slopes: Tensor, offsets: Tensor, start: Tensor) -> Tensor:
    """Join the steps in pairs, solve for the pairs' ends, and fill in the steps between."""
    length = offsets.shape[1]
    if length == 1:
        return _step(slopes, offsets, start)
    first, second = slice(0, length - 1, 2), slice(1, None, 2)
    joined = ops.sum(slopes[:, second, :, :, None] * slopes[:, first, None], axis=3)
    odd = _states(joined, _step(slopes[:, second], offsets[:, second], offsets[:, first]), start)
    before = ops.concatenate([start, odd], axis=1)[:, : (length + 1) // 2]
    even = _step(slopes[:, ::2], offsets[:, ::2], before)
    pairs = ops.stack([even[:, : length // 2], odd], axis=2)
    woven = ops.reshape(pairs, (-1, length // 2 * 2, *offsets.shape[2:]))
    return ops.concatenate([woven, even[:, -1:]], axis=1) if length % 2 else woven


def _step(slopes: Tensor, offsets: Tensor, states: Tensor) -> Tensor:
    return ops.sum(slopes * states[:, :, None], axis=3) + offsets
