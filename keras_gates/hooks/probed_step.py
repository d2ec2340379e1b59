"""Gradient norms of one training step: as tensors inside it, and as a record afterwards."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gates.framework.private import Tensor
from keras_gates.hooks.record import Record
from keras_gates.hooks.step_log import StepLog
from keras_gates.hooks.watch import CellCall, by_name

# What a step returns, in a form that replicas can average: `_totals` by layer, and a vector of the
# loss, `StepLog.clips` and each weight's norm.
Measured = tuple[dict[str, Tensor], Tensor]


class Probes:
    """Keeps the names that go with the tensors, since a compiled step returns only those.

    Attributes:
        hidden: the layers that ran, but whose gradient could not be seen.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.hidden: list[str] = []
        self._parts: dict[str, tuple[str, ...]] = {}
        self._paths: list[str] = []

    def measure(self, log: StepLog, data: Any) -> Measured:
        """After the step that `log` watched, and in the same trace."""
        is_trained = any(backward.variables for backward in log.backwards)
        totals = self._totals_by_layer(log, data) if is_trained else {}
        weights, first = log.weight_norms(), log.loss
        self._paths = list(weights)
        loss = log.total(first.value if first else np.nan) * log.replicas  # Keras takes their mean
        clips = ops.unstack(ops.cast(log.clips, log.dtype), 2)
        return totals, ops.stack([loss, *clips, *weights.values()])

    def record(self, measured: Measured, unseen: list[keras.Variable]) -> Record:
        totals, scalars = measured
        sums = {name: ops.convert_to_numpy(totals[name]) for name in self._parts if name in totals}
        with np.errstate(invalid="ignore"):  # at a step that is padding throughout
            by_time = {name: table[:, :-1] / table[:, -1:] for name, table in sums.items()}
        loss, checked, clipped, *weights = ops.convert_to_numpy(scalars).tolist()
        by_path = dict(zip(self._paths, weights, strict=True)) | {w.path: np.nan for w in unseen}
        return Record(loss, by_time, self._parts, by_path, clipped > 0 if checked else None)

    def _totals_by_layer(self, log: StepLog, data: Any) -> dict[str, Tensor]:
        scales = _assign_norms(log)
        calls, examples = by_name(log.cell_calls), self._averaged_over(data, log.replicas)
        self._parts = self._parts | {name: call.parts for name, call in calls.items()}
        self.hidden = [call.name for call in log.cell_calls if call.name not in calls]
        return {
            name: _totals(call, log.total(examples) / log.total(scales.get(id(call), 1.0)))
            for name, call in calls.items()
        }

    def _averaged_over(self, data: Any, replicas: int) -> Tensor:
        """The number of examples by which the loss was divided."""
        losses = [loss for loss in tree.flatten(self.model.loss) if loss is not None]
        if losses and {getattr(f, "reduction", "mean") for f in losses} <= {"sum", "none", None}:
            return 1
        first = next(tensor for tensor in tree.flatten(data) if tensor is not None)
        return ops.shape(first)[0] * replicas


def _assign_norms(log: StepLog) -> dict[int, Tensor]:
    """Give each call of a layer its norms, and return their loss scales by the call's id.

    Of several backward passes, those count that were taken for the layer's own weights: not the
    generator's loss on its way through a discriminator, nor a gradient by the input.
    """
    scales = {}
    for call in log.cell_calls:
        weights = set(map(log.id_of, call.cell.weights))
        own = [backward for backward in log.backwards if backward.variables & weights]
        training = [backward for backward in log.backwards if backward.variables]
        for backward in own or training:
            if id(call) in backward.probes and call.norms is None:
                call.norms = backward.probes[id(call)]
                scales[id(call)] = log.loss_of(backward).scale
        if any(id(call) in backward.probes for backward in log.backwards):
            call.is_hidden = call.norms is None  # a gradient reached it, so zeros would be untrue
    return scales


def _totals(call: CellCall, factor: Tensor) -> Tensor:
    """Sums over the batch, and in the last column their count: replicas can average these."""
    norms, mask = call.norms_or_zeros(), call.scan.mask
    real = ops.ones_like(norms[..., 0]) if mask is None else ops.cast(mask, norms.dtype)
    sums = ops.sum(norms, axis=0) * ops.cast(factor, norms.dtype)
    return ops.concatenate([sums, ops.sum(real, axis=0)[:, None]], axis=1)
