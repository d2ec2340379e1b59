"""Hooks on PyTorch. A probed step runs eagerly, also where the others are compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import tree

from keras_gates.framework import fitting, private
from keras_gates.framework.private import Tensor
from keras_gates.hooks.probed_step import Measured
from keras_gates.hooks.step_log import Backward, StepLog, Update
from keras_gates.hooks.steps import Steps
from keras_gates.hooks.watch import CellCall


class _Tie(torch.autograd.Function):
    """A copy of the probe that seems to depend on the sources, and adds to no gradient."""

    @staticmethod
    def forward(ctx: Any, listener: Any, probe: Tensor, *sources: Tensor) -> Tensor:
        ctx.listener = listener
        return probe.clone()

    @staticmethod
    def backward(ctx: Any, norms: Tensor) -> tuple[None, ...]:
        ctx.listener(norms.detach())
        return (None,) * len(ctx.needs_input_grad)


def tied(model: keras.Layer, call: CellCall, listener: Callable[[Tensor], None]) -> Tensor | None:
    """The call's probe, tied to the weights so that even `torch.autograd.grad` reaches it."""
    if not torch.is_grad_enabled():
        return None
    is_recorded = False  # whether a backward pass has itself become part of the graph

    def listen(norms: Tensor) -> None:
        nonlocal is_recorded
        if is_recorded:  # the fused engine's norms leave out what comes through that pass
            call.norms, call.is_hidden = None, True
        else:
            listener(norms)
            is_recorded = torch.is_grad_enabled()

    inputs = filter(torch.is_tensor, tree.flatten([call.scan.x, call.scan.states]))
    weights = map(private.storage, model.trainable_weights)
    return _Tie.apply(listen, call.probe.requires_grad_(), *inputs, *weights)


class Log(StepLog):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._weights = list(map(private.storage, model.trainable_weights))
        self._filled: list[tuple[Backward, dict[int, Tensor]]] = []  # each `.grad` that it left

    def follow(self, call: CellCall) -> Tensor:
        return tied(self.model, call, functools.partial(self._note_norms, call))

    def _grad(
        self, grad: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        weights = set(map(id, tree.flatten(inputs))) & set(map(id, self._weights))
        with self._differentiating(Backward(outputs, weights)):
            return grad(outputs, inputs, *args, **kwargs)

    def _fill_grads(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._differentiating(noted := Backward(tensors, set())):
            backward(tensors, *args, **kwargs)
        self._filled.append((noted, {id(w): w.grad for w in self._weights if w.grad is not None}))

    def _note_update(self, update: Update) -> None:
        """`backward` names no weights. It was for those that are updated before a `zero_grad`."""
        weights = [private.storage(weight) for weight, _ in update.gradients]
        for backward, grads in self._filled:
            backward.variables |= {id(w) for w in weights if grads.get(id(w), False) is w.grad}
        # Only the norms are kept, since the gradients may yet be changed in place.
        update.gradients = [(w, self.norm_of(g.detach(), update)) for w, g in update.gradients]
        super()._note_update(update)

    def finish(self, changed: Sequence[keras.Variable]) -> list[keras.Variable]:
        """Returns those of the `changed` weights that no optimiser of Keras' has updated."""
        unseen = self.not_updated(changed)
        for backward, grads in self._filled:
            backward.variables |= set(map(self.id_of, unseen)) & set(grads)
        return unseen

    intercepted = (
        *StepLog.intercepted,
        (torch.autograd, "grad", _grad),
        (torch.autograd, "backward", _fill_grads),
    )


class BackendSteps(Steps):
    out_of_sight = (
        "inside a further `torch.compile` or a second-order gradient, or otherwise than through "
        "Keras' optimisers and `backward` or `torch.autograd.grad`"
    )
    memory_errors = (MemoryError, torch.OutOfMemoryError)

    @staticmethod
    def is_chief(model: keras.Model) -> bool:
        return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    def _take_probed(self, batch: Any) -> Measured:
        log, weights = Log(self.model), self.model.trainable_weights
        before = list(map(fitting.count_of_writes, weights))
        with log.active():
            self.logs = self.model.train_step(batch)
        counts = zip(weights, before, strict=True)
        self.unseen = log.finish([w for w, count in counts if fitting.count_of_writes(w) != count])
        with torch.no_grad():
            return self.probes.measure(log, batch)
