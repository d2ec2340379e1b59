"""What hooks need of Keras' callbacks and optimisers, beyond their public interface."""

import collections
import contextlib
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList as PartialBatchList

from keras_gates.framework.patching import overridden
from keras_gates.framework.private import Tensor

_JAX_STATE = [
    f"{kind}_variables" for kind in ("trainable", "non_trainable", "optimizer", "metrics")
]

_lock = threading.Lock()
_interceptions: collections.Counter[tuple[object, str]] = collections.Counter()
_own_methods: dict[tuple[object, str], Callable[..., Any] | None] = {}


def once_weights_are_final(callback: keras.callbacks.Callback, action: Callable[[], None]) -> None:
    """From `callback.on_train_end`: run `action` now, or last if weights may yet change.

    A callback is given no reference to its list, so that is found on the call stack.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not keras.callbacks.CallbackList.on_train_end.__code__:
        frame = frame.f_back
    callbacks = frame.f_locals["self"].callbacks if frame else []
    # It is in no list if it was called by hand.
    later = callbacks[callbacks.index(callback) + 1 :] if callback in callbacks else []
    if not any(map(_may_change_weights, later)):
        action()
        return

    def on_train_end(logs: object) -> None:
        callbacks[callbacks.index(last)] = keras.callbacks.Callback()  # Keras is iterating
        action()

    callbacks.append(last := keras.callbacks.LambdaCallback(on_train_end=on_train_end))


def _may_change_weights(callback: keras.callbacks.Callback) -> bool:
    """In its `on_train_end`. One that isn't known to leave them alone may."""
    method, stock = getattr(callback.on_train_end, "__func__", None), keras.callbacks
    if method is stock.EarlyStopping.on_train_end:
        return callback.restore_best_weights
    harmless = (stock.Callback, stock.BackupAndRestore, stock.CSVLogger, stock.TensorBoard)
    return not any(method is kind.on_train_end for kind in harmless)


@contextlib.contextmanager
def intercepted(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a class's or module's function to `wrapper(function, ...)`, from every thread.

    Threads may enter and leave in any order, if they all pass the same `wrapper`.
    """
    key = (owner, name)
    with _lock:
        if not _interceptions[key]:
            method, _own_methods[key] = getattr(owner, name), vars(owner).get(name)
            setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))
        _interceptions[key] += 1
    try:
        yield
    finally:
        with _lock:
            _interceptions[key] -= 1
            if not _interceptions[key]:
                if own := _own_methods.pop(key):
                    setattr(owner, name, own)
                else:
                    delattr(owner, name)


def updating_optimizers(
    optimizer: keras.Optimizer, variables: Sequence[keras.Variable] | None = None
) -> list[keras.Optimizer]:
    """The optimiser, or those inside a `LossScaleOptimizer` or a `MultiOptimizer`.

    A `MultiOptimizer` has no parts until it is built, so pass the `variables` it will update.
    """
    if variables and not optimizer.built:
        optimizer.build(list(variables))
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def live_optimizers() -> list[keras.Optimizer]:
    """Every optimiser in the process that updates weights itself. Keras keeps no list of them."""
    kinds = [keras.Optimizer]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    found = [o for o in gc.get_referrers(*kinds) if type(o) in kinds and hasattr(o, "_iterations")]
    return [optimizer for optimizer in found if updating_optimizers(optimizer) == [optimizer]]


def count_of_applies(optimizer: keras.Optimizer) -> int:
    """Unlike `iterations`, this counts the calls that only accumulate."""
    return int(optimizer._iterations.numpy())


def is_about_to_update(optimizer: keras.Optimizer) -> Tensor:
    """From inside `apply`: false if this call only accumulates its gradients."""
    return (optimizer._iterations + 1) % (optimizer.gradient_accumulation_steps or 1) == 0


def count_of_writes(weight: keras.Variable) -> int:
    """On PyTorch, a number that rises whenever the weight is changed."""
    return weight._value._version


def stateless_values() -> list[Tensor]:
    """The values that variables have been given in the current `StatelessScope`."""
    return list(scope.state_mapping.values()) if (scope := get_stateless_scope()) else []


def put_jax_state(model: keras.Model, state: Sequence[list[Tensor]]) -> None:
    """During `fit`, leave the state where a callback's `self.model` will read it from."""
    vars(model).update(
        _jax_state=dict(zip(_JAX_STATE, state, strict=True)), _jax_state_synced=False
    )


def take_jax_state(model: keras.Model) -> tuple[list[Tensor], ...]:
    """The state that was put there, with whatever a callback has since done to the variables."""
    if model._jax_state_synced:
        everything = dict.fromkeys(_JAX_STATE, True)
        put_jax_state(model, model._get_jax_state(**everything, purge_model_variables=True))
    return tuple(model._jax_state.values())


@contextlib.contextmanager
def before_clipping(
    optimizer: keras.Optimizer, listener: Callable[[list[Tensor]], None]
) -> Iterator[None]:
    """Show `listener` the gradients as they are clipped: unscaled, and averaged if accumulated."""
    clip = functools.partial(type(optimizer)._clip_gradients, optimizer)

    def show_and_clip(gradients: list[Tensor]) -> list[Tensor]:
        listener(gradients)
        return clip(gradients)

    if "_clip_gradients" in vars(optimizer):  # another replica is listening
        yield
    else:
        with overridden(optimizer, "_clip_gradients", show_and_clip):
            yield
