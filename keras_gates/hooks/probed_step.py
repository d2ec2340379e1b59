"""A model's own training step, made to return gradient norms beside its logs."""

import collections
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gates.engines.probes import norm
from keras_gates.framework import distribution, private
from keras_gates.framework.patching import overridden
from keras_gates.framework.private import Tensor
from keras_gates.hooks.record import Record
from keras_gates.hooks.step_log import StepLog, total
from keras_gates.hooks.unseen import UnseenUpdates
from keras_gates.hooks.watch import CellCall, Watch

Logs = dict[str, Tensor]


class ProbedStep:
    """Call it with one batch. The model is touched only while the step is traced or run eagerly.

    Attributes:
        logs: of the latest call, as soon as it has updated the weights: None if it failed before.
        unseen: the paths of the weights that it updated out of sight. Their norms are NaN.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self._train_step = model, model.train_step
        self.logs: Logs | None = None
        self._clips = distribution.local_variable(model.distribute_strategy, np.zeros(2, "float32"))
        self._parts: dict[str, tuple[str, ...]] = {}
        self._paths: list[str] = []
        self._applies: collections.Counter[keras.Optimizer] = collections.Counter()
        self._updates = UnseenUpdates(model)
        self.unseen: list[str] = []
        self._function = train_function_for(model, self._step)

    def __call__(self, batch: Any) -> Record:
        self.logs = None
        self._updates.before_step()
        self.logs, totals, scalars = self._function([batch])
        sums = {name: np.asarray(totals[name]) for name in self._parts if name in totals}
        with np.errstate(invalid="ignore"):  # at a step that is padding throughout
            by_time = {name: table[:, :-1] / table[:, -1:] for name, table in sums.items()}
        loss, checked, clipped, *weights = np.asarray(scalars).tolist()
        self.unseen = [weight.path for weight in self._updates.weights(self._applies)]
        by_path = dict(zip(self._paths, weights, strict=True)) | dict.fromkeys(self.unseen, np.nan)
        return Record(loss, by_time, self._parts, by_path, clipped > 0 if checked else None)

    def _step(self, data: Any) -> tuple[Logs, dict[str, Tensor], Tensor]:
        log = StepLog(self._clips)
        watch: Watch = Watch(self.model, lambda seen: log.follow(id(seen), seen.probe))
        self._clips.assign(tf.zeros_like(self._clips))
        with watch.active(), log.active():
            logs = self._train_step(data)
        if tf.executing_eagerly():
            self.logs = logs

        totals = self._totals_by_layer(watch, log, data) if log.backwards else {}
        weights = _weight_norms(log)
        self._paths, self._applies = list(weights), log.applies
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        first = log.loss
        loss = total(first.value if first else np.nan) * replicas  # Keras takes their mean
        clips = tf.unstack(tf.cast(self._clips, "float64"))
        scalars = tf.stack([loss, *clips, *weights.values()])
        if distribution.has_workers(self.model.distribute_strategy):
            totals, scalars = distribution.as_rows((totals, scalars))
        return logs, totals, scalars

    def _totals_by_layer(self, watch: Watch, log: StepLog, data: Any) -> dict[str, Tensor]:
        scales = _assign_norms(watch.cell_calls, log)
        calls, examples = watch.by_name(), self._averaged_over(data)
        self._parts = self._parts | {name: seen.parts for name, seen in calls.items()}
        return {
            name: _totals(seen, examples / tf.cast(scales.get(id(seen), 1.0), "float64"))
            for name, seen in calls.items()
        }

    def _averaged_over(self, data: Any) -> Tensor:
        """The number of examples by which the loss was divided."""
        losses = [loss for loss in keras.tree.flatten(self.model.loss) if loss is not None]
        if losses and {getattr(f, "reduction", "mean") for f in losses} <= {"sum", "none", None}:
            return tf.constant(1, "float64")
        first = next(tensor for tensor in keras.tree.flatten(data) if tensor is not None)
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        return tf.cast(tf.shape(first)[0] * replicas, "float64")


def train_function_for(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What Keras would make of `step`: compiled, distributed and repeated as the model asks."""
    plain = model.train_function
    with overridden(model, "train_step", step):
        model.make_train_function(force=True)
    function, model.train_function = model.train_function, plain
    return function


def _assign_norms(calls: list[CellCall], log: StepLog) -> dict[int, Tensor]:
    """Give each call of a layer its norms, and return their loss scales by the call's id.

    Of several backward passes, those count that were taken for the layer's own weights: not the
    generator's loss on its way through a discriminator, nor a gradient by the input.
    """
    scales = {}
    for call in calls:
        weights = {id(private.storage(weight)) for weight in call.cell.weights}
        own = [backward for backward in log.backwards if backward.variables & weights]
        training = [backward for backward in log.backwards if backward.variables]
        for backward in own or training:
            if id(call) in backward.probes and call.norms is None:
                call.norms = backward.probes[id(call)]
                scales[id(call)] = log.loss_of(backward).scale
    return scales


def _totals(call: CellCall, factor: Tensor) -> Tensor:
    """Sums over the batch, and in the last column their count: replicas can average these."""
    norms, mask = call.norms_or_zeros(), call.scan.mask
    real = tf.ones_like(norms[..., 0]) if mask is None else tf.cast(mask, norms.dtype)
    sums = tf.reduce_sum(norms, axis=0) * tf.cast(factor, norms.dtype)
    return tf.concat([sums, tf.reduce_sum(real, axis=0)[:, None]], axis=1)


def _weight_norms(log: StepLog) -> dict[str, Tensor]:
    norms: dict[str, Tensor] = {}
    replica = tf.distribute.get_replica_context()
    for update in log.updates:
        scale = tf.cast(update.scale, "float64")
        for variable, gradient in update.gradients:
            if replica.num_replicas_in_sync > 1 and not update.is_summed:
                gradient = replica.all_reduce("sum", tf.convert_to_tensor(gradient))
            path = getattr(variable, "path", variable.name)
            norms[f"{path}_{len(norms)}" if path in norms else path] = _norm(gradient) / scale
    return norms


def _norm(gradient: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # a row that was looked up twice appears twice
        rows, places = tf.unique(gradient.indices)
        gradient = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    if gradient.dtype == tf.float64:
        return norm(tf.reshape(gradient, [-1]))
    return tf.sqrt(2 * tf.nn.l2_loss(tf.cast(gradient, "float64")))  # wide enough for any square
