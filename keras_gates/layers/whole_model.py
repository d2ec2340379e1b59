"""Things done to every recurrent layer of a model."""

import logging
from typing import TypeVar

import keras

from keras_gates.cells.base import at_least_one
from keras_gates.engines import dispatch
from keras_gates.engines.choice import lasting_objection
from keras_gates.engines.own_loops import UNREACHED
from keras_gates.framework import private
from keras_gates.framework.patching import never, patch

Model = TypeVar("Model", bound=keras.Layer)

_logger = logging.getLogger("keras_gates")


def recurrent_layers(model: keras.Layer) -> dict[str, keras.layers.RNN]:
    """Every recurrent layer in `model`, by name, or by path where a name is taken twice."""
    paths: dict[keras.layers.RNN, list[str]] = {}

    def visit(layer: keras.Layer, path: list[str]) -> None:
        if isinstance(layer, keras.layers.RNN):
            paths.setdefault(layer, path or [layer.name])
        else:
            for child in private.sublayers(layer):
                visit(child, [*path, child.name])

    visit(model, [])
    names = [layer.name for layer in paths]
    found: dict[str, keras.layers.RNN] = {}
    for layer, path in paths.items():
        name = layer.name if names.count(layer.name) == 1 else "/".join(path)
        found[f"{name}_{len(found)}" if name in found else name] = layer
    return found


def accelerate(model: Model) -> Model:
    """Put the model's stock recurrent layers on the fused engine, in place, and return it.

    Its results, its masking and its saved form stay those of stock Keras. Each layer that can't be
    fused is logged with the reason; `unfused_layers` returns the same.
    """
    _attach(model)
    for name, reason in unfused_layers(model).items():
        _logger.warning('keras-gates: layer "%s" stays on the portable engine: %s.', name, reason)
    return model


def _attach(model: keras.Layer) -> None:
    for layer in recurrent_layers(model).values():
        dispatch.attach(layer)
    for part in [model, *private.sublayers(model, recursive=True)]:
        if isinstance(part, keras.Model):  # graphs traced so far hold the stock loops
            part.train_function = part.test_function = part.predict_function = None


def unfused_layers(model: keras.Layer) -> dict[str, str]:
    """By name, the recurrent layers that `fit` and `predict` don't run fused, each with the reason.

    A stock layer counts as it would be after `accelerate`. Nothing is run, so a layer with a loop
    of its own shows only once it has been called.
    """
    reasons = {name: _why_unfused(layer) for name, layer in recurrent_layers(model).items()}
    return {name: reason for name, reason in reasons.items() if reason}


def _why_unfused(layer: keras.layers.RNN) -> str | None:
    if getattr(layer, "last_engine", None) is UNREACHED:
        return UNREACHED.reason
    return next(filter(None, (lasting_objection(layer, c) for c in dispatch.cells_of(layer))), None)


def truncate_bptt(model: Model, steps: int | None) -> Model:
    """From now on, train `model` with the gradient cut every `steps` steps; None undoes it.

    The state is still carried from chunk to chunk, so the outputs don't change. This is a way of
    training: it holds only for calls with `training=True`, and is not saved with the model.
    """
    chunk = None if steps is None else at_least_one("steps", steps)
    for layer in recurrent_layers(model).values():
        vars(layer)["bptt_steps"] = chunk
    for wrapper, switch in private.joint_kernel_switches(model):
        vars(wrapper).pop(switch, None)
        if chunk:
            patch(wrapper, switch, never)
    _attach(model)
    return model


def reset_states(model: keras.Layer) -> None:
    """Zero the carried state of every stateful recurrent layer in `model`."""
    for layer in recurrent_layers(model).values():
        for state in keras.tree.flatten(layer.states or []):
            state.assign(keras.ops.zeros(state.shape, state.dtype))
