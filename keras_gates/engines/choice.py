"""Which engine runs a call, and why."""

import dataclasses
import functools
from typing import Any, Protocol

from keras_gates.cells.recurrence import Recurrence
from keras_gates.cells.standard import equations_of
from keras_gates.engines import cudnn, fused, parallel, portable, xla
from keras_gates.engines.readout import with_readout
from keras_gates.engines.request import Request
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.errors import InputError
from keras_gates.framework import backends, private

WISHES = ("auto", "fused", "portable")


class Engine(Protocol):
    HOW: str

    def objection(self, request: Request, scan: Scan) -> str | None:
        """Why this engine can't have the call."""

    def run(self, request: Request, scan: Scan) -> ScanOutputs: ...


# The first with no objection runs. To users, all but the first are "portable".
ENGINES: tuple[Engine, ...] = (fused, cudnn, parallel, xla, portable)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The engine that ran a layer's latest call or trace: "fused" or "portable", and why."""

    name: str
    reason: str


def checked_engine(engine: str) -> str:
    if engine not in WISHES:
        raise InputError(f"Argument `engine` must be one of {WISHES}. Received: {engine!r}.")
    return engine


def run_best(layer: Any, cell: Any, scan: Scan) -> tuple[ScanOutputs, Choice]:
    equations = equations_of(cell)
    if equations is None:
        return _run(Request(layer, cell, None), scan)
    x, *states = (backends.cast(tensor, cell.compute_dtype) for tensor in (scan.x, *scan.states))
    with private.in_layer_scope(cell):  # whose dtype need not be the layer's
        first = x[:, 0] if scan.training and cell.dropout else None
        recurrence = Recurrence.of(cell, equations, first, states[0], scan.training)
        return _run(Request(layer, cell, recurrence), dataclasses.replace(scan, x=x, states=states))


def _run(request: Request, scan: Scan) -> tuple[ScanOutputs, Choice]:
    engine, *others = ENGINES
    choice = Choice("fused", engine.HOW)
    if reason := engine.objection(request, scan):
        if request.wish == "fused":
            raise InputError(
                f'Layer "{request.layer.name}" has engine="fused", but {reason}. '
                'Use engine="auto" to run such calls on the portable engine.'
            )
        scan = dataclasses.replace(scan, unroll=scan.unroll or fused.is_streaming(request, scan))
        engine = next(other for other in others if not other.objection(request, scan))
        choice = Choice("portable", f"{reason}; it runs {engine.HOW}" if engine.HOW else reason)
    return with_readout(functools.partial(engine.run, request), request.recurrence, scan), choice


def lasting_objection(layer: Any, cell: Any) -> str | None:
    """Why no call of this cell in this layer is fused. The step of a built cell is traced."""
    equations = equations_of(cell)
    reason = fused.objection_to_settings(layer, cell, equations is not None)
    if reason or equations is None or not cell.built:
        return reason
    with private.in_layer_scope(cell):
        return fused.objection_to_step(Request(layer, cell, Recurrence.of(cell, equations)))
