"""What a `train_step` does with its gradients and optimisers, however many it has."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gates.engines.probes import norm
from keras_gates.framework import fitting, private
from keras_gates.framework.patching import overridden
from keras_gates.framework.private import Tensor
from keras_gates.hooks.watch import CellCall, Watch


@dataclasses.dataclass
class Loss:
    """A loss without its scaling, and the loss scale by which it was multiplied."""

    value: Tensor
    scale: Tensor


@dataclasses.dataclass
class Backward:
    """One backward pass.

    Attributes:
        variables: the weights that it was taken for, by `StepLog.id_of`.
        probes: by the id of its `CellCall`, the gradient of each probe that it reached.
    """

    target: Tensor
    variables: set[int]
    probes: dict[int, Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Update:
    """One call of `optimizer.apply`."""

    gradients: list[tuple[keras.Variable, Tensor]]
    scale: Tensor
    optimizer: keras.Optimizer


# Under `tf.distribute` each replica's thread has its own.
_current: contextvars.ContextVar["StepLog | None"] = contextvars.ContextVar("log", default=None)


class StepLog:
    """Lists the cells' calls, backward passes and updates made in `with log.active()`.

    It changes none of them. Each backend has a subclass, which intercepts its backward passes.
    """

    dtype = "float32"  # the widest that Keras' ops keep
    replicas = 1  # that each run the step on a share of the batch

    def __init__(self, model: keras.Layer) -> None:
        self.model, self._watch = model, Watch(model, self.follow)
        self.cell_calls = self._watch.cell_calls
        self.backwards: list[Backward] = []
        self.updates: list[Update] = []
        self.applies: collections.Counter[keras.Optimizer] = collections.Counter()
        self._scaled: list[tuple[Tensor, Loss]] = []  # by the result of each `scale_loss`
        self._clips: Any = np.zeros(2, "float32")
        self._trace = self.current_trace()  # the step's own
        self._noted_trace = self._trace  # the one whose calls are intercepted now
        self._changes = contextlib.ExitStack()
        self._backward: Backward | None = None  # the one that is under way
        self._in_call = False

    @staticmethod
    def current_trace() -> object:
        """What tensors belong to now. Those of a nested graph or trace can't leave it."""
        return None

    @staticmethod
    def id_of(variable: Any) -> int:
        """The same for a Keras variable as for the backend's own inside it."""
        return id(private.storage(variable) if isinstance(variable, keras.Variable) else variable)

    def follow(self, call: CellCall) -> Tensor:
        """The call's probe, such that each backward pass gives its gradient to `_note_norms`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._watch.active(), self._changes as changes:
            changes.callback(_current.reset, _current.set(self))
            for owner, name, note in self.intercepted:
                wrapper = functools.partial(_dispatch, note)
                changes.enter_context(fitting.intercepted(owner, name, wrapper))
            yield

    @property
    def clips(self) -> Tensor:
        """How many gradients were checked against a clipping limit, and how many were over it."""
        return self._clips

    def total(self, loss: Any) -> Tensor:
        """A backward pass differentiates the sum of its targets' elements."""
        sums = [ops.sum(ops.cast(part, self.dtype)) for part in tree.flatten(loss)]
        return functools.reduce(ops.add, sums)

    def weight_norms(self) -> dict[str, Tensor]:
        """By path, the norm of each gradient that an optimiser was given, without loss scaling."""
        norms: dict[str, Tensor] = {}
        for update in self.updates:
            scale = self.total(update.scale)
            for variable, gradient in update.gradients:
                path = getattr(variable, "path", variable.name)
                size = self.norm_of(gradient, update) / scale
                norms[f"{path}_{len(norms)}" if path in norms else path] = size
        return norms

    def norm_of(self, gradient: Tensor, update: Update) -> Tensor:
        return ops.cast(norm(ops.reshape(gradient, (-1,))), self.dtype)

    def not_updated(self, weights: Sequence[keras.Variable]) -> list[keras.Variable]:
        """Those that no update in sight can have changed. A moving average may change any."""
        known = {id(weight) for update in self.updates for weight, _ in update.gradients}
        for optimizer in self.applies:
            if optimizer.use_ema:
                known |= set(map(id, private.optimized_variables(optimizer)))
        return [weight for weight in weights if id(weight) not in known]

    @property
    def loss(self) -> Loss | None:
        """The first that was differentiated by any weight."""
        trained = (self.loss_of(backward) for backward in self.backwards if backward.variables)
        return next(trained, self._scaled[0][1] if self._scaled else None)

    def loss_of(self, backward: Backward) -> Loss:
        """Unless straight from `scale_loss`, a target has the scale of its weights' optimiser."""
        for scaled, loss in self._scaled:
            if scaled is backward.target:
                return loss
        scales = (
            update.scale
            for update in self.updates
            if any(self.id_of(weight) in backward.variables for weight, _ in update.gradients)
        )
        scale = next(scales, self._scaled[-1][1].scale if self._scaled else 1.0)
        return Loss(self.total(backward.target) / self.total(scale), scale)

    @contextlib.contextmanager
    def _differentiating(self, backward: Backward) -> Iterator[None]:
        self.backwards.append(backward)
        with overridden(self, "_backward", backward):
            yield

    def _note_norms(self, call: CellCall, norms: Tensor) -> None:
        if self._backward and self.current_trace() == self._trace:
            self._backward.probes[id(call)] = norms
        else:
            call.is_hidden = True

    def _scale_loss(
        self, scale_loss: Callable[..., Tensor], optimizer: keras.Optimizer, loss: Tensor
    ) -> Tensor:
        scaled = scale_loss(optimizer, loss)
        self._scaled.append((scaled, Loss(ops.stop_gradient(loss), scale_loss(optimizer, 1.0))))
        return scaled

    def _apply(
        self,
        apply: Callable[..., Any],
        optimizer: keras.Optimizer,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> Any:
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        for part in fitting.updating_optimizers(optimizer, trainable_variables):
            self.applies[part] += 1
            if part.clipnorm or part.global_clipnorm or part.clipvalue:
                count = functools.partial(self._count_clip, part)
                self._changes.enter_context(fitting.before_clipping(part, count))
        scale = optimizer.scale_loss(1.0) if self._scaled else 1.0  # `apply` may change it
        result = apply(optimizer, grads, trainable_variables)
        if len(grads):
            variables = trainable_variables or private.optimized_variables(optimizer)
            pairs = [(v, g) for v, g in zip(variables, grads, strict=False) if g is not None]
            self._note_update(Update(pairs, scale, optimizer))
        return result

    def _note_update(self, update: Update) -> None:
        self.updates.append(update)

    def _count_clip(self, optimizer: keras.Optimizer, gradients: list[Tensor]) -> None:
        values = [ops.cast(value, "float32") for value in gradients if value is not None]
        if optimizer.global_clipnorm or optimizer.clipnorm:
            squares = ops.stack([ops.sum(ops.square(value)) for value in values])
            size = ops.sqrt(ops.sum(squares) if optimizer.global_clipnorm else ops.max(squares))
        else:
            size = ops.max(ops.stack([ops.max(ops.abs(value)) for value in values]))
        limit = optimizer.global_clipnorm or optimizer.clipnorm or optimizer.clipvalue
        is_over = ops.cast(size > limit, "float32")
        self._add_to_clips(optimizer, ops.stack([ops.ones_like(is_over), is_over]))

    def _add_to_clips(self, optimizer: keras.Optimizer, counts: Tensor) -> None:
        self._clips = ops.add(self._clips, counts)

    # Each class or module, the name of its function, and the method that stands in for that.
    intercepted: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
        (keras.Optimizer, "scale_loss", _scale_loss),
        (keras.Optimizer, "apply", _apply),
        (keras.optimizers.LossScaleOptimizer, "scale_loss", _scale_loss),
        (keras.optimizers.LossScaleOptimizer, "apply", _apply),
    )


def _dispatch(
    note: Callable[..., Any], method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Only the step's own calls are noted: not other threads', nested graphs' or nested calls."""
    log = _current.get()
    if log is None or log._in_call or log.current_trace() != log._noted_trace:
        return method(*args, **kwargs)
    log._in_call = True
    try:
        return note(log, method, *args, **kwargs)
    finally:
        log._in_call = False
