"""What the engines are asked to run."""

import dataclasses
import functools
from typing import Any

from keras import ops

from keras_gates.cells.recurrence import Recurrence
from keras_gates.compiler.cpu.signature import Operands
from keras_gates.engines.scan import Scan
from keras_gates.engines.trace.recording import Recording
from keras_gates.engines.trace.steps import traced
from keras_gates.framework import backends
from keras_gates.framework.private import Tensor


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of one of a layer's cells. A cell that runs as it is written has no `recurrence`."""

    layer: Any
    cell: Any
    recurrence: Recurrence | Any

    @property
    def wish(self) -> str:
        """The layer's argument `engine`."""
        return getattr(self.layer, "engine", "auto")

    @functools.cached_property
    def _traced(self) -> Recording | str:
        return (
            "the cell runs as it is written" if self.recurrence is None else traced(self.recurrence)
        )

    @property
    def why_no_graph(self) -> str | None:
        """The first to ask has the step traced."""
        return self._traced if isinstance(self._traced, str) else None

    @property
    def recording(self) -> Recording:
        assert isinstance(self._traced, Recording)
        return self._traced

    def operands(self, scan: Scan) -> Operands[Tensor]:
        """The tensors that the step's graph runs on."""
        recording = self.recording
        return Operands(
            x=scan.x,
            states=scan.states,
            weights=recording.weights(self.recurrence),
            probe=scan.probe,
            constants=ops.convert_to_tensor(recording.constants, recording.step.dtype),
            dropout=self.recurrence.masks,
            mask=scan.mask,
            cuts=scan.cuts,
        )

    def objection_to_accelerating(self, scan: Scan) -> str | None:
        """Why the engines that run the step's graph on an accelerator can't have this call."""
        if self.wish != "auto" or scan.unroll:
            return "the layer asks for a plain loop"
        if not backends.accelerator_of(self.cell):
            return "the layer is placed on a CPU"
        return self.why_no_graph
