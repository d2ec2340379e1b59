"""The part of the hooks that is each backend's own: how it differentiates, and how it trains."""

import importlib
import types

import keras

from keras_gates.errors import InputError
from keras_gates.hooks.steps import Steps


def backend_module() -> types.ModuleType:
    """That of the backend in use. No other backend is imported."""
    backend = keras.backend.backend()
    if backend not in ("tensorflow", "jax", "torch"):
        raise InputError(
            f"The hooks need gradients, which Keras' {backend} backend doesn't take. Set "
            "KERAS_BACKEND to tensorflow, jax or torch before importing Keras."
        )
    return importlib.import_module(f"{__name__}.{backend}")


def steps_class() -> type[Steps]:
    return backend_module().BackendSteps
