"""Mistakes that Keras lets through to the loop, in our layers and in accelerated ones alike."""

import dataclasses

import keras
from keras import tree

from keras_gates.engines.scan import Scan
from keras_gates.errors import InputError
from keras_gates.framework import private


def check_time_distributed(layer: keras.layers.RNN) -> None:
    if keras.backend.backend() != "tensorflow":  # the others know every length
        return

    import tensorflow as tf

    if not tf.executing_eagerly() and private.mapped_over_unknown_length():
        raise InputError(
            f'Layer "{layer.name}" is in a `TimeDistributed` whose axis 1 varies in length, where '
            "Keras takes the batch size for that length. Pad that axis to one length, compile "
            "with `run_eagerly=True`, or fold it into the batch with `keras.ops.reshape`."
        )


def check_stateful_batch(layer: keras.layers.RNN, rows: int | None) -> None:
    if isinstance(rows, int) and _carried_rows(layer) not in (None, rows):
        raise InputError(f"{_stateful_message(layer)} {rows}.")


def with_batch_checked(layer: keras.layers.RNN, scan: Scan) -> Scan:
    """The same check in a graph that learns its batch size only as it runs.

    A batch of one would otherwise be broadcast over the states.
    """
    if (batch := _carried_rows(layer)) is None or scan.x.shape[0] is not None:
        return scan
    if keras.backend.backend() != "tensorflow" or (tracer := private.tracer()) == "export":
        return scan

    import tensorflow as tf

    if tracer != "keras" or private.tracing_for_xla():
        # XLA drops assertions, and converters may refuse them. This op's name is its message.
        name = f"stateful_layer_needs_a_batch_size_of_{batch}"
        return dataclasses.replace(
            scan, x=tf.ensure_shape(scan.x, (batch, *scan.x.shape[1:]), name)
        )
    rows = tf.shape(scan.x)[0]
    check = tf.raw_ops.Assert(condition=rows == batch, data=[_stateful_message(layer), rows])
    with tf.control_dependencies([check]):
        # Even the shapes must wait for the check, or an op that reads only those fails first.
        x, states = tree.map_structure(lambda tensor: tensor[:rows], (scan.x, scan.states))
    return dataclasses.replace(scan, x=x, states=states)


def _carried_rows(layer: keras.layers.RNN) -> int | None:
    return tree.flatten(layer.states)[0].shape[0] if layer.stateful and layer.states else None


def _stateful_message(layer: keras.layers.RNN) -> str:
    batch = _carried_rows(layer)
    return (
        f"Layer {layer.name} is stateful, so every batch must have the batch size of {batch} that "
        f"it was built for. Pass `batch_size={batch}` and a multiple of {batch} examples. "
        "Received a batch of"
    )
