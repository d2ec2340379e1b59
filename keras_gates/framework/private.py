"""Every private name of Keras and TensorFlow that this package leans on.

They move between minor releases, so each one has a test in tests/test_private.py.
"""

import inspect
from typing import Any

from keras.src import backend
from keras.src.backend.common.masking import get_keras_mask
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell as DropoutRNNCell

Tensor = Any  # of whichever backend is in use

scan = backend.rnn.rnn
attached_mask = get_keras_mask

_EXPORTERS = ("keras.src.export.", "tensorflow.lite.", "tensorflow.python.saved_model.", "tf2onnx.")


def sublayers(layer: Any, recursive: bool = False) -> list[Any]:
    return layer._flatten_layers(include_self=False, recursive=recursive)


def takes_training(layer: Any) -> bool:
    return getattr(layer, "_call_has_training_arg", False)


def clear_dropout_masks(layer: Any) -> None:
    layer._maybe_reset_dropout_masks(layer.cell)


def has_cudnn(layer: Any) -> bool:
    """Whether a stock LSTM or GRU with this layer's settings would run on cuDNN."""
    if not getattr(layer, "use_cudnn", False) or layer.cell.recurrent_dropout:
        return False
    cell = layer.cell
    settings = (cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias)
    reset_after = {"reset_after": cell.reset_after} if hasattr(cell, "reset_after") else {}
    return backend.backend() == "tensorflow" and backend.rnn.cudnn_ok(*settings, **reset_after)


def tracer() -> str | None:
    """Who is tracing the current graph: "export", "keras" (fit, evaluate, predict) or neither.

    Nothing but the call stack tells an export from any other trace.
    """
    modules = set()
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        modules.add(frame.f_globals.get("__name__") or "")
    if any(module.startswith(_EXPORTERS) for module in modules):
        return "export"
    return "keras" if "keras.src.backend.tensorflow.trainer" in modules else None


def tracing_for_xla() -> bool:
    import tensorflow as tf
    from tensorflow.python.ops import control_flow_util

    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def on_tape(tensors: list[Tensor]) -> bool:
    """Whether an open gradient tape is following any of the tensors."""
    from tensorflow.python.eager import record

    return record.should_record_backprop(tensors)


def forbid_saving(reason: str) -> None:
    """Make `tf.saved_model.save` refuse the graph being traced, and any that calls it."""
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    if hasattr(graph, "mark_as_unsaveable"):
        graph.mark_as_unsaveable(reason)
