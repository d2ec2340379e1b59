"""The loop: a cell's own Python in Keras' scan, differentiated by the backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_gates.cells.equations import Equations
from keras_gates.cells.recurrence import joined, listening
from keras_gates.engines.masks import as_shown, without_padding
from keras_gates.engines.probes import by_gate, product_taps, tap_state
from keras_gates.engines.request import Request
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework import private
from keras_gates.framework.private import Tensor

HOW = ""

Body = Callable[[Tensor, Any], tuple[Any, Any]]  # (input, states) -> (output, new states)


def objection(request: Request, scan: Scan) -> None:
    """The loop takes any call."""


def run(request: Request, scan: Scan) -> ScanOutputs:
    cell, recurrence = request.cell, request.recurrence
    # Unrolled, a stock cell gives the very ops of stock Keras, which tools that read a graph know.
    is_as_stock = request.layer.unroll and scan.probe is None and not isinstance(cell, Equations)
    if recurrence is None or is_as_stock:
        return run_cell(cell, scan)
    x = recurrence.prepare(without_padding(scan))
    return loop(recurrence.step, x, scan, joined, len(recurrence.gates))


def run_cell(cell: Any, scan: Scan) -> ScanOutputs:
    """Run any Keras cell, through its own `call`."""
    options = {"training": scan.training} if private.takes_training(cell) else {}

    def step(x: Tensor, states: Any) -> tuple[Tensor, Any]:
        output, new = (cell if callable(cell) else cell.call)(x, states, **options)
        return output, new if tree.is_nested(new) else [new]

    gates = len(cell.gates) if isinstance(cell, Equations) else 1
    return loop(step, without_padding(scan), scan, gates=gates)


def loop(
    step: Body, x: Tensor, scan: Scan, show: Callable[[Any], Any] = lambda y: y, gates: int = 1
) -> ScanOutputs:
    """Loop `step` over `x`, and `show` each output. Each gate may have a recurrent product."""
    if scan.cuts is not None:
        cuts = ops.cast(scan.cuts[..., None], x.dtype)
        step, x = _beside_input(functools.partial(_cut_step, step), x, cuts)
    if scan.probe is not None:
        step, x = _beside_input(
            functools.partial(_probed_step, step), x, by_gate(scan.probe, gates)
        )

    def body(x: Tensor, states: Any) -> tuple[Tensor, Any]:
        output, new = step(x, states)
        return show(output), list(new)

    # At a masked step JAX's scan would show the first state, which need not be the output.
    shown_here = scan.mask is not None and keras.backend.backend() == "jax"
    last, outputs, states = private.scan(
        body,
        x,
        scan.states,
        go_backwards=scan.reverse,
        mask=scan.mask,
        unroll=scan.unroll,
        input_length=x.shape[1],
        zero_output_for_mask=scan.zero_masked or shown_here,
        return_all_outputs=scan.sequences or shown_here,
    )
    if shown_here:
        outputs = tree.map_structure(functools.partial(as_shown, scan), outputs)
        last = tree.map_structure(lambda steps: steps[:, -1], outputs)
    return last, outputs, list(states)


def _beside_input(step: Callable[..., Any], x: Tensor, extra: Tensor) -> tuple[Body, Tensor]:
    """Keras scans one input, so `extra` travels in further columns, to step(x, extra, states)."""
    shape, dtype, width = tuple(x.shape[2:]), x.dtype, math.prod(x.shape[2:])

    def unpacking(row: Tensor, states: Any) -> tuple[Tensor, Any]:
        x, columns = ops.split(row, [width], axis=-1)
        return step(ops.cast(ops.reshape(x, (-1, *shape)), dtype), columns, states)

    flat = ops.cast(ops.reshape(x, (*ops.shape(x)[:2], width)), extra.dtype)
    return unpacking, ops.concatenate([flat, extra], axis=-1)


def _cut_step(step: Body, x: Tensor, cut: Tensor, states: Any) -> tuple[Tensor, Any]:
    def stopped(state: Tensor) -> Tensor:
        rows = ops.reshape(cut > 0, (-1, *[1] * (len(state.shape) - 1)))
        return ops.where(rows, ops.stop_gradient(state), state)

    return step(x, tree.map_structure(stopped, states))


def _probed_step(step: Body, x: Tensor, probes: Tensor, states: Any) -> tuple[Tensor, Any]:
    columns = ops.unstack(probes, probes.shape[-1], axis=-1)
    of_gates = columns[len(tree.flatten(states)) :]
    with listening(product_taps(of_gates)):
        output, new = step(x, states)
    parts = tree.flatten(new)
    tapped = list(map(tap_state, parts, columns))

    # Where the output is a state, the gradient that arrives through it is that state's too.
    def shown(value: Tensor) -> Tensor:
        return next((t for t, part in zip(tapped, parts, strict=True) if part is value), value)

    return tree.map_structure(shown, output), tree.pack_sequence_as(new, tapped)
