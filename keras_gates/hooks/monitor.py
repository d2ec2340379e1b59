"""Per-time-step gradient norms in a PyTorch or JAX training loop of your own."""

import contextlib
import functools

import keras

from keras_gates.errors import InputError
from keras_gates.framework.private import Tensor
from keras_gates.hooks.backends import backend_module
from keras_gates.hooks.norms import ExampleNorms
from keras_gates.hooks.watch import CellCall, Watch, by_name


class FlowMonitor(ExampleNorms):
    """Finds the gradient's norm at every time step, on PyTorch and JAX.

    Run the model and take the gradient inside the block. On JAX the block goes inside any
    `jax.jit`, and the norms are returned from it. On TensorFlow, use `GradientTape`.

    Example:
        with kg.FlowMonitor(model) as monitor:
            model.compute_loss(x, y, model(x, training=True)).backward()
        monitor.norms["lstm"]["c"]  # (batch, time)

    Args:
        model: the model or layer whose recurrent layers are followed, stock or ours.
    """

    def __init__(self, model: keras.Layer) -> None:
        if keras.backend.backend() == "tensorflow":
            raise InputError("FlowMonitor is for PyTorch and JAX. Use `kg.GradientTape` here.")
        self._backend, self._watch = backend_module(), Watch(model, self._follow)
        self._watching = contextlib.ExitStack()

    def __enter__(self) -> "FlowMonitor":
        self._watch.cell_calls.clear()
        self._trace = self._backend.Log.current_trace()
        self._watching.enter_context(self._watch.active())
        return self

    def __exit__(self, *exception: object) -> None:
        self._watching.close()

    def _follow(self, call: CellCall) -> Tensor:
        return self._backend.tied(self._watch.model, call, functools.partial(self._note, call))

    def _note(self, call: CellCall, norms: Tensor) -> None:
        if self._backend.Log.current_trace() == self._trace:
            call.norms = norms

    def _calls(self) -> dict[str, CellCall]:
        if reached := [call for call in self._watch.cell_calls if call.norms is not None]:
            return by_name(reached)
        raise InputError(
            f'No gradient was seen to reach a recurrent layer of "{self._watch.model.name}". Call '
            "the model and take the gradient inside the block, with no further `jax.jit`, "
            "`torch.compile`, map, loop or branch between the block and the layers."
        )
