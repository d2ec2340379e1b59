"""Running Keras code on stand-in tensors, and being told each op that it applies to them.

Keras' ops build a symbolic call for any `KerasTensor`. That method and a few others are wrapped,
once, to turn aside while this thread is intercepting. For everyone else they do what they did.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras

from keras_gates.framework import private

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul", "lt", "le", "gt", "ge", "eq", "ne")


class StandIn(keras.KerasTensor):
    __array_ufunc__ = __jax_array__ = None  # so that NumPy and JAX leave `array * self` to us

    def __init__(self, shape: tuple[int | None, ...], dtype: str) -> None:
        super().__init__(shape, dtype, record_history=False, name="stand_in")
        private.mark_as_input(self)


class Interceptor(Protocol):
    def operation(self, operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        """What an op or a layer returns for arguments among which are stand-ins."""

    def for_each_example(self, row: Any) -> StandIn:
        """A stand-in for a tensor of shape (1, ...), repeated along the batch axis."""

    def side_effect(self, what: str) -> None:
        """Called before something that stand-ins can't show, such as changing a variable."""


_interceptors: dict[int, list[Interceptor]] = {}  # by thread, the innermost last


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    _wrap_keras()
    (own := _interceptors.setdefault(threading.get_ident(), [])).append(interceptor)
    try:
        with private.keeping_automatic_names():
            yield
    finally:
        own.pop()
        if not own:
            del _interceptors[threading.get_ident()]


def _current() -> Interceptor | None:
    if not _interceptors:  # all that `torch.compile` meets; a context variable would stop it
        return None
    own = _interceptors.get(threading.get_ident())
    return own[-1] if own else None


@functools.cache
def _wrap_keras() -> None:
    for kind in (keras.Operation, keras.Layer):
        _wrap(kind, "symbolic_call", _symbolic_call)
    for name in _ARITHMETIC:
        _wrap(private.VARIABLE, f"__{name}__", _deferring)
    _wrap(private.VARIABLE, "assign", _announcing("changes a variable or draws random numbers"))
    _wrap(keras.Layer, "add_loss", _announcing("adds a loss"))
    for name, shape_index in {"zeros": 0, "ones": 0, "full": 0, "broadcast_to": 1}.items():
        _wrap(private.BACKEND_NUMPY, name, functools.partial(_filling, shape_index))
    private.replace_backend_of_activations_and_layers(_Backend)
    if keras.backend.backend() == "torch":
        _wrap_torch()


def _wrap_torch() -> None:
    """PyTorch hands a stand-in to a custom gradient's forward pass, and forgets the gradient."""
    from torch.autograd import Function

    stock = vars(Function)["apply"].__func__

    @functools.wraps(stock)
    def apply(*args: Any, **kwargs: Any) -> Any:
        if (interceptor := _current()) and _has_stand_in(args, kwargs):
            interceptor.side_effect("has a custom gradient")
        return stock(*args, **kwargs)

    Function.apply = classmethod(apply)  # type: ignore[assignment]


def _wrap(owner: object, name: str, instead: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        if interceptor := _current():
            return instead(interceptor, stock, *args, **kwargs)
        return stock(*args, **kwargs)

    setattr(owner, name, method)


def _has_stand_in(*values: Any) -> bool:
    return any(isinstance(value, StandIn) for value in keras.tree.flatten(values))


def _symbolic_call(interceptor: Interceptor, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (interceptor.operation if _has_stand_in(args[1:], kwargs) else stock)(*args, **kwargs)


def _filling(shape_index: int, interceptor: Interceptor, stock: Any, *args: Any, **kw: Any) -> Any:
    """For `ops.ones(ops.shape(x))` and its like. A stand-in's batch size is None."""
    shape = args[shape_index] if shape_index < len(args) else None
    if not (isinstance(shape, tuple | list) and shape and shape[0] is None):
        return stock(*args, **kw)
    row = stock(*args[:shape_index], (1, *shape[1:]), *args[shape_index + 1 :], **kw)
    return interceptor.for_each_example(row)


def _deferring(_: Interceptor, stock: Any, variable: keras.Variable, other: Any) -> Any:
    """So that Python leaves `variable * stand_in` to the stand-in."""
    return NotImplemented if isinstance(other, StandIn) else stock(variable, other)


def _announcing(what: str) -> Callable[..., Any]:
    def method(interceptor: Interceptor, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        interceptor.side_effect(what)
        return stock(*args, **kwargs)

    return method


class _Backend:
    """Some activations and layers call the backend itself. Here they get `keras.ops` instead."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        if not _current():
            return getattr(self._backend, name)
        return self if name in ("ops", "nn", "numpy") else getattr(keras.ops, name)
