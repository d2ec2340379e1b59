"""On a GPU, LSTM and GRU are left to cuDNN wherever stock Keras would."""

from collections.abc import Callable

import keras
from keras import ops, tree

from keras_gates.cells.equations import Equations
from keras_gates.engines import portable
from keras_gates.engines.masks import in_running_order, without_padding
from keras_gates.engines.request import Request
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework import private
from keras_gates.framework.patching import overridden
from keras_gates.framework.private import Tensor

HOW = "on cuDNN"


def objection(request: Request, scan: Scan) -> str | None:
    layer = request.layer
    if scan.is_stepwise:
        return "cuDNN hides its steps from hooks and truncation"
    if getattr(layer, "use_cudnn", False) is True:
        return None
    if isinstance(layer.cell, Equations) or request.recurrence is None:
        return "the step isn't Keras' own"
    if scan.mask is not None and keras.backend.backend() != "tensorflow":
        return "cuDNN takes masks only on TensorFlow"
    if not (private.has_cudnn(layer) and layer.cell.implementation == 2):
        return "stock Keras wouldn't use cuDNN"
    return None


def run(request: Request, scan: Scan) -> ScanOutputs:
    """Call the stock loop. Masks that cuDNN would assert on go to ours instead."""
    layer = request.layer
    stock = keras.layers.LSTM if isinstance(layer, keras.layers.LSTM) else keras.layers.GRU

    def on_cudnn() -> ScanOutputs:
        if scan.mask is not None:
            x = without_padding(scan)
            return stock.inner_loop(layer, x, scan.states, scan.mask, scan.training)
        with overridden(layer, "go_backwards", False):  # JAX's would turn its outputs round
            x = in_running_order(scan, scan.x)
            return stock.inner_loop(layer, x, scan.states, None, scan.training)

    def flat(loop: Callable[[], ScanOutputs]) -> list[Tensor]:
        last, outputs, states = loop()
        return [last, outputs if scan.sequences else last, *tree.flatten(states)]

    if scan.mask is None:
        last, outputs, *states = flat(on_cudnn)
    else:
        steps = ops.cast(scan.mask, "int32")
        right_padded = ops.logical_and(
            ops.all(scan.mask[:, 0]), ops.all(steps[:, 1:] <= steps[:, :-1])
        )
        branches = lambda: flat(on_cudnn), lambda: flat(lambda: portable.run(request, scan))
        last, outputs, *states = ops.cond(right_padded, *branches)
    return last, outputs, states
