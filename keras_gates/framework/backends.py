"""Where Keras' backends differ in ways that matter here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import keras

from keras_gates.framework import private

P = ParamSpec("P")
T = TypeVar("T")


def require_tensorflow(what: str) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"{what} needs Keras' TensorFlow backend, and the backend is {backend}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras. The layers, the hooks and the "
            "measures work on JAX and PyTorch too."
        )


def _on(backend: str) -> bool:
    return keras.backend.backend() == backend


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator for Python that `torch.compile` must run as it is, between two of its graphs."""
    if not _on("torch"):
        return function
    import torch

    return torch.compiler.disable(function)


def current_graph() -> object:
    """The TensorFlow graph that ops go into now. The other backends have none."""
    if not _on("tensorflow"):
        return None
    import tensorflow as tf

    return tf.compat.v1.get_default_graph()


def run_as_graph(function: Callable[[], Any]) -> Any:
    """Call `function` once, traced as a whole where that is far quicker than op by op."""
    if _on("jax"):
        import jax

        return jax.jit(function)()
    if not _on("tensorflow"):
        return function()
    import tensorflow as tf

    return tf.function(function, autograph=False).get_concrete_function()()


def accelerator_of(layer: Any) -> str | None:
    """The kind of device that holds the layer's weights, such as "GPU"; None for a CPU."""
    stored = private.storage(layer.weights[0]) if layer.weights else None
    if _on("jax"):
        import jax

        kind = jax.default_backend()  # a traced weight is on no device yet
    elif stored is None:
        return None
    elif _on("tensorflow"):
        import tensorflow as tf

        kind = tf.DeviceSpec.from_string(stored.device).device_type or "CPU"
    else:
        kind = stored.device.type if _on("torch") else "CPU"
    return {"CPU": None, "CUDA": "GPU"}.get(kind.upper(), kind.upper())


def dtype_of(tensor: Any) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def read(weight: Any, dtype: str | None = None) -> Any:
    """A weight's value as a tensor, which later changes to the weight leave alone."""
    if not _on("tensorflow"):
        return cast(keras.ops.copy(weight), dtype)
    import tensorflow as tf

    return cast(tf.convert_to_tensor(weight), dtype)  # several times quicker than Keras' `copy`


def cast(tensor: Any, dtype: str | None) -> Any:
    return tensor if dtype in (None, dtype_of(tensor)) else keras.ops.cast(tensor, dtype)


def is_eager() -> bool:
    """Whether a loop runs its Python body at each step. JAX's always traces it."""
    if not _on("tensorflow"):
        return not _on("jax")
    import tensorflow as tf

    return tf.executing_eagerly()


def with_gradients() -> contextlib.AbstractContextManager[None]:
    if not _on("torch"):
        return contextlib.nullcontext()
    import torch

    return torch.enable_grad()


def takes_gradients() -> bool:
    """PyTorch turns them off in `no_grad`, and in the forward pass of a custom gradient."""
    if not _on("torch"):
        return True
    import torch

    return torch.is_grad_enabled()


def dtype_errors() -> tuple[type[Exception], ...]:
    """What a layer raises when it is made to compute in a dtype that it doesn't take."""
    if not _on("tensorflow"):
        return TypeError, RuntimeError
    import tensorflow as tf

    return TypeError, tf.errors.InvalidArgumentError


@contextlib.contextmanager
def keeping_64_bits() -> Iterator[None]:
    """On JAX and PyTorch, Keras' ops would narrow every result to 32 bits."""
    with contextlib.ExitStack() as stack:
        stack.callback(keras.config.set_x64_mode, keras.config.x64_mode())
        if _on("jax"):
            import jax

            flag = "jax_explicit_x64_dtypes"  # which Keras turns on, but never off
            stack.callback(jax.config.update, flag, getattr(jax.config, flag))
        keras.config.set_x64_mode("explicit_x64")
        yield
