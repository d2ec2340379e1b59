"""Hooks on TensorFlow: eagerly, in graphs, under XLA and on several devices."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gates.engines.probes import noting_bypassed
from keras_gates.framework import backends, distribution, fitting, private
from keras_gates.framework.patching import method_author, overridden
from keras_gates.framework.private import Tensor
from keras_gates.hooks.probed_step import Measured
from keras_gates.hooks.step_log import Backward, StepLog, Update
from keras_gates.hooks.steps import Logs, Steps
from keras_gates.hooks.watch import CellCall


class Log(StepLog):
    """`clips` is a variable, since optimisers clip inside branches that no tensor can leave."""

    dtype = "float64"
    current_trace = staticmethod(backends.current_graph)

    def __init__(self, model: keras.Model, clips: tf.Variable) -> None:
        super().__init__(model)
        self.replicas = model.distribute_strategy.num_replicas_in_sync
        self._anchor = tf.identity(0.0)  # every tape watches it, and every probe depends on it
        self._clips = clips
        clips.assign(tf.zeros_like(clips))

    def follow(self, call: CellCall) -> Tensor:
        @tf.custom_gradient
        def tie(anchor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            def gradient(norms: Tensor) -> Tensor:
                self._note_norms(call, norms)
                return tf.zeros_like(anchor)

            return tf.identity(call.probe), gradient

        return tie(self._anchor)

    def norm_of(self, gradient: Tensor, update: Update) -> Tensor:
        if self.replicas > 1 and not distribution.is_given_sums(update.optimizer):
            replica = tf.distribute.get_replica_context()
            gradient = replica.all_reduce("sum", tf.convert_to_tensor(gradient))
        if isinstance(gradient, tf.IndexedSlices):  # a row that was looked up twice appears twice
            rows, places = tf.unique(gradient.indices)
            gradient = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
        if gradient.dtype == tf.float64:
            return super().norm_of(gradient, update)
        return tf.sqrt(2 * tf.nn.l2_loss(tf.cast(gradient, "float64")))  # no square overflows

    def _count_clip(self, optimizer: keras.Optimizer, gradients: list[Tensor]) -> None:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        super()._count_clip(optimizer, values)

    def _add_to_clips(self, optimizer: keras.Optimizer, counts: Tensor) -> None:
        self._clips.assign_add(counts)

    def _enter(self, enter: Callable[..., Any], tape: tf.GradientTape) -> tf.GradientTape:
        entered = enter(tape)
        tape.watch(self._anchor)
        return entered

    def _gradient(
        self,
        gradient: Callable[..., Any],
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        flat = tf.nest.flatten(sources)
        variables = {self.id_of(s) for s in flat if isinstance(s, keras.Variable | tf.Variable)}
        backward = Backward(target, variables)
        with self._differentiating(backward), noting_bypassed() as bypassed:
            found = gradient(tape, target, sources, *args, **kwargs)
        for call in self.cell_calls:
            if id(call.scan.probe) in bypassed:
                backward.probes.pop(id(call), None)
                call.is_hidden = True
        return found

    intercepted = (
        *StepLog.intercepted,
        (tf.GradientTape, "__enter__", _enter),
        (tf.GradientTape, "gradient", _gradient),
    )


class BackendSteps(Steps):
    out_of_sight = (
        "inside a further `tf.function`, `tf.while_loop` or `tf.cond`, otherwise than through "
        "Keras' optimisers and a `tf.GradientTape`, or within a second-order gradient (for which "
        'a layer needs engine="portable")'
    )
    memory_errors = (MemoryError, tf.errors.ResourceExhaustedError)

    @staticmethod
    def is_chief(model: keras.Model) -> bool:
        return distribution.is_chief(model.distribute_strategy)

    def built_for(self, batches: Iterator[Any]) -> Iterator[Any]:
        first = next(batches)
        if not self.model.built:
            # Keras traces a single step on its batch, and a loop of them on the data set's shapes.
            is_loop = self.model.steps_per_execution > 1 and not self.model.run_eagerly
            with contextlib.suppress(Exception):  # the step itself is about to meet the same
                _build(self.model, getattr(batches, "element_spec", first) if is_loop else first)
        return itertools.chain([first], batches)

    def take_all(self, batches: Iterator[Any]) -> tuple[Logs | None, int]:
        if self.model.steps_per_execution == 1:
            return self.plain(batches), 1
        return self._counted(batches)

    def is_the_models_own(self, error: Exception) -> bool:
        was_running = self.model.run_eagerly or isinstance(error, tf.errors.OpError)
        return was_running and super().is_the_models_own(error)

    def _take_probed(self, batch: Any) -> Measured:
        self._updates.before_step()
        self.logs, measured = self._probed([batch])
        self.unseen = self._updates.weights(self._applies)
        return measured

    @functools.cached_property
    def _probed(self) -> Callable[[Any], Any]:
        train_step, strategy = self.model.train_step, self.model.distribute_strategy
        clips = distribution.local_variable(strategy, np.zeros(2, "float32"))

        def step(data: Any) -> tuple[Logs, Measured]:
            with (log := Log(self.model, clips)).active():
                logs = train_step(data)
            if tf.executing_eagerly():
                self.logs = logs
            self._applies: collections.Counter[keras.Optimizer] = log.applies
            found = self.probes.measure(log, data)
            return logs, distribution.as_rows(found) if distribution.has_workers(
                strategy
            ) else found

        return _train_function_for(self.model, step)

    @functools.cached_property
    def _counted(self) -> "_CountedSteps":
        return _CountedSteps(self.model)

    @functools.cached_property
    def _updates(self) -> "_UnseenUpdates":
        return _UnseenUpdates(self.model)


def _train_function_for(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What Keras would make of `step`: compiled, distributed and repeated as the model asks."""
    plain = model.train_function
    with overridden(model, "train_step", step):
        model.make_train_function(force=True)
    function, model.train_function = model.train_function, plain
    return function


def _build(model: keras.Model, batch: Any) -> None:
    """Make the weights just as the first step would, without taking it."""
    if not model.run_eagerly:
        tf.function(model.train_step, autograph=False).get_concrete_function(batch)
    elif type(model).train_step is keras.Model.train_step:
        with keras.StatelessScope():
            model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)


class _CountedSteps:
    """Up to `steps_per_execution` steps in one call. Keras doesn't say how many the data had."""

    def __init__(self, model: keras.Model) -> None:
        counter = distribution.local_variable(model.distribute_strategy, np.int64(0))
        train_step = model.train_step

        def step(data: Any) -> Logs:
            counter.assign_add(1)
            return train_step(data)

        self._counter, self._total = counter, 0
        self._function: Callable[[Any], Logs] = _train_function_for(model, step)

    def __call__(self, batches: Iterator[Any]) -> tuple[Logs, int]:
        logs = self._function(batches)
        before, self._total = self._total, int(self._counter.numpy())
        return logs, self._total - before


class _UnseenUpdates:
    """Optimisers that ran out of sight, in a branch, a loop or a further `tf.function`.

    Such code may have been traced long before, and then runs no Python. Its optimisers still count
    their updates, so those counts are compared with the updates that were seen.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._before: dict[keras.Optimizer, int] = {}
        is_stock = method_author(model, "train_step") == "keras"
        found = [] if is_stock else fitting.live_optimizers()
        self._optimizers = [o for o in found if not o.built or self._weights_of(o)]

    def before_step(self) -> None:
        self._before = {o: fitting.count_of_applies(o) for o in self._optimizers}

    def weights(self, seen: collections.Counter[keras.Optimizer]) -> list[keras.Variable]:
        """The model's weights whose optimiser has been applied more often than was `seen`."""
        return [
            weight
            for optimizer, before in self._before.items()
            if fitting.count_of_applies(optimizer) - before > seen[optimizer]
            for weight in self._weights_of(optimizer)
        ]

    def _weights_of(self, optimizer: keras.Optimizer) -> list[keras.Variable]:
        optimized = set(map(Log.id_of, private.optimized_variables(optimizer)))
        return [weight for weight in self._model.weights if Log.id_of(weight) in optimized]
