"""Per-time-step gradient norms in a training loop of your own."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from keras_gates.engines.probes import noting_bypassed
from keras_gates.errors import InputError
from keras_gates.framework.private import Tensor
from keras_gates.hooks.norms import ExampleNorms
from keras_gates.hooks.watch import CellCall, Watch


class GradientTape(tf.GradientTape, ExampleNorms):
    """A `tf.GradientTape` that also finds the gradient's norm at every time step.

    Example:
        with kg.GradientTape(model) as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)
        tape.norms["lstm"]["c"]  # (batch, time)

    Args:
        model: the model or layer whose recurrent layers are followed, stock or ours.
        optimizer: if the target is `optimizer.scale_loss(loss)`, pass it to get unscaled norms.
    """

    def __init__(
        self,
        model: keras.Layer,
        persistent: bool = False,
        watch_accessed_variables: bool = True,
        *,
        optimizer: keras.Optimizer | None = None,
    ) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise RuntimeError(
                f"GradientTape needs Keras' TensorFlow backend, and the backend is {backend}. "
                "Use `kg.FlowMonitor` there."
            )
        super().__init__(persistent, watch_accessed_variables)
        self.seen = Watch(model, self._follow)
        self._optimizer = optimizer
        self._loss_scale: Tensor = None
        self._watching = contextlib.ExitStack()

    def _follow(self, call: CellCall) -> Tensor:
        self.watch(call.probe)
        return call.probe

    def __enter__(self) -> "GradientTape":
        super().__enter__()
        self._watching.enter_context(self.seen.active())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._watching.close()
        super().__exit__(*exception)

    def reset(self) -> None:
        super().reset()
        self.seen.cell_calls.clear()

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.seen.can_see():  # `jacobian` calls this from a graph of its own
            return super().gradient(target, sources, *args, **kwargs)
        probes = [call.probe for call in self.seen.cell_calls]
        with noting_bypassed() as bypassed:
            gradients, norms = super().gradient(target, (sources, probes), *args, **kwargs)
        for call, found in zip(self.seen.cell_calls, norms, strict=True):
            call.norms, call.is_hidden = found, id(call.scan.probe) in bypassed
        self._loss_scale = self._optimizer.scale_loss(1.0) if self._optimizer else 1.0
        return gradients

    def _calls(self) -> dict[str, CellCall]:
        if not self.seen.cell_calls:
            raise InputError(
                f'No recurrent layer of "{self.seen.model.name}" ran in view of the hooks. They '
                "see layers that subclass `keras.layers.RNN` and are called directly: not from "
                "inside a further `tf.function`, `tf.while_loop` or `tf.cond`."
            )
        if self._loss_scale is None:
            raise RuntimeError("There are no norms yet. Call `tape.gradient(loss, ...)` first.")
        if hidden := [call.name for call in self.seen.cell_calls if call.is_hidden]:
            raise InputError(
                f'The target holds a gradient that was taken through "{hidden[0]}". The fused '
                'engine has no norms for that: build the layer with engine="portable".'
            )
        return self.seen.by_name()
