"""On a GPU, the portable engine leaves LSTM and GRU to cuDNN wherever stock Keras would."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_gates.engines.portable import without_padding
from keras_gates.engines.scan import Result, Scan
from keras_gates.framework.private import Tensor


def run(layer: Any, scan: Scan, otherwise: Callable[[], Result]) -> Result:
    """Call the stock loop. Masks that cuDNN would assert on go to `otherwise` instead."""
    stock = keras.layers.LSTM if isinstance(layer, keras.layers.LSTM) else keras.layers.GRU

    def on_cudnn() -> Result:
        return stock.inner_loop(layer, without_padding(scan), scan.states, scan.mask, scan.training)

    def flat(loop: Callable[[], Result]) -> list[Tensor]:
        last, outputs, states = loop()
        return [last, outputs if scan.sequences else last, *tree.flatten(states)]

    if scan.mask is None:
        last, outputs, *states = flat(on_cudnn)
    else:
        steps = ops.cast(scan.mask, "int32")
        right_padded = ops.logical_and(
            ops.all(scan.mask[:, 0]), ops.all(steps[:, 1:] <= steps[:, :-1])
        )
        branches = lambda: flat(on_cudnn), lambda: flat(otherwise)
        last, outputs, *states = ops.cond(right_padded, *branches)
    return last, outputs, states
