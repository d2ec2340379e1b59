"""Calling a live model on NumPy examples, in bounded memory, and leaving it as it was."""

import contextlib
import dataclasses
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
from keras import layers, ops, tree

from keras_gates.cells.standard import equations_of
from keras_gates.engines import dispatch
from keras_gates.errors import InputError
from keras_gates.framework import backends, private
from keras_gates.framework.patching import overridden
from keras_gates.framework.private import Tensor
from keras_gates.hooks.watch import Watch
from keras_gates.layers.whole_model import recurrent_layers
from keras_gates.reach.examples import Group, Sample, concatenated, take

Result = TypeVar("Result")

ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention)
_WHOLE = (
    layers.RNN,
    layers.Bidirectional,
    layers.TimeDistributed,
    layers.TextVectorization,
    *ATTENTION,
)
_STEPS_PER_BATCH, _OUTPUTS_PER_BATCH = 32_768, 2**21
_WORTH_TRACING = 300  # steps, for a look at a few examples
_MANY_OPERATIONS, _FEW_SHAPES = 16, 4

_one_at_a_time = threading.RLock()


class NotANumber(InputError):
    """The model's output is NaN, so there is nothing to measure."""

    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite for some examples, so there is nothing to "
            "measure. Check the input for NaN, and the weights for a training that diverged."
        )


@contextlib.contextmanager
def undisturbed(model: keras.Layer) -> Iterator[None]:
    """Stateful layers start from zeros, and whatever a pass would change is discarded."""
    recurrent = recurrent_layers(model).values()
    with _one_at_a_time, contextlib.ExitStack() as stack:
        for layer in recurrent:
            note = getattr(layer, "last_engine", None)
            stack.enter_context(overridden(layer, "last_engine", note))
        carried = tree.flatten([layer.states or [] for layer in recurrent])
        zeros = [(state, ops.zeros(state.shape, state.dtype)) for state in carried]
        stack.enter_context(keras.StatelessScope(zeros))
        yield


def in_widest_precision(model: keras.Layer, measure: Callable[[str], Result]) -> Result:
    """Measure with the model computing in float64, or in float32 if a layer insists."""
    with _one_at_a_time:
        try:
            with backends.keeping_64_bits(), private.computing_in(model, "float64"):
                return measure("float64")
        except backends.dtype_errors():
            with private.computing_in(model, "float32"):
                return measure("float32")


def rounding_error(model: keras.Layer) -> float:
    """The relative error of one operation in the narrowest float that any layer computes in."""
    dtypes = {layer.compute_dtype for layer in [model, *private.sublayers(model, recursive=True)]}
    bits = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
    return 2.0 ** -min((bits[dtype] for dtype in dtypes if dtype in bits), default=23)


def compiled_if_slow(
    model: keras.Layer,
    function: Callable[..., Any],
    often: bool = False,
    static: tuple[int, ...] = (),
) -> Callable[..., Any]:
    """Fused layers run at once. A portable scan is worth the time that tracing it takes.

    So is a model of many operations that is called `often`, since each costs time in Python.
    JAX would compile each operation by itself, and each scan at every call. `static` are the
    places of the arguments that aren't tensors.
    """
    if keras.backend.backend() == "jax":
        import jax

        parts = [model, *private.sublayers(model, recursive=True)]
        is_eager = getattr(model, "run_eagerly", False) or not all(p.supports_jit for p in parts)
        return function if is_eager else jax.jit(function, static_argnums=static)
    if keras.backend.backend() != "tensorflow":
        return function

    import tensorflow as tf

    operations = getattr(model, "operations", None) or private.sublayers(model)
    if often and len(operations) >= _MANY_OPERATIONS and not getattr(model, "run_eagerly", False):
        return tf.function(function, autograph=False)
    for layer in recurrent_layers(model).values():
        cells = dispatch.cells_of(layer)
        if getattr(layer, "engine", None) == "portable" or not all(map(equations_of, cells)):
            return tf.function(function, autograph=False)
    return function


def fitted(model: keras.Layer, sample: Sample) -> Sample:
    """The inputs in the model's own dtypes, to be rounded and masked as in `predict`."""
    if not model.built:
        raise InputError(f'"{model.name}" has no weights yet. Build it, or call it on a batch.')
    return Sample(dataclasses.replace(group, x=_as_declared(model, group.x)) for group in sample)


def _as_declared(model: keras.Layer, x: Any) -> Any:
    arrays, declared = tree.flatten(x), list(getattr(model, "inputs", None) or [])
    if isinstance(x, dict) and set(x) == {tensor.name for tensor in declared}:
        declared.sort(key=lambda tensor: tensor.name)
    if len(declared) != len(arrays):
        floats = model.variable_dtype
        return tree.map_structure(lambda a: a.astype(floats) if a.dtype.kind == "f" else a, x)
    cast = []
    for array, tensor in zip(arrays, declared, strict=True):
        if array.ndim < len(tensor.shape) and tensor.shape[-1] == 1 and array.shape[1:] != (1,):
            array = array[..., None]  # as `predict` allows
        cast.append(array if tensor.dtype == "string" else array.astype(tensor.dtype, copy=False))
    if any(a.ndim < len(t.shape) for a, t in zip(cast, declared, strict=True)):
        raise InputError(
            f"The inputs have shapes {[a.shape for a in arrays]}, and the model takes "
            f"{[t.shape for t in declared]}. Batch the data set, or pass a batch of examples."
        )
    return tree.pack_sequence_as(x, cast)


def batches(model: keras.Layer, group: Group, outputs: int = 1) -> Iterator[tuple[np.ndarray, int]]:
    """Each batch's rows, and how many of them are new: the rest repeat those, to fill it up.

    `outputs` is the number of values that the model gives for one example.
    """
    total = len(group)
    most = max(1, min(_STEPS_PER_BATCH // group.steps, _OUTPUTS_PER_BATCH // outputs))
    size = math.ceil(total / math.ceil(total / most))
    for layer in recurrent_layers(model).values():
        if layer.states is not None:
            size = tree.flatten(layer.states)[0].shape[0]
    for start in range(0, total, size):
        count = min(size, total - start)
        yield start + np.arange(size) % count, count


def as_tensors(arrays: Any, floats: str | None = None) -> Any:
    """With `floats`, every array of floats gets that dtype."""

    def convert(array: np.ndarray | None) -> Tensor | None:
        if array is None:
            return None
        if floats and "float" in array.dtype.name:
            return ops.convert_to_tensor(array.astype(floats), floats)
        return ops.convert_to_tensor(array, array.dtype.name if array.dtype.kind == "f" else None)

    return tree.map_structure(convert, arrays)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer: its tensor arguments, the mask that it got, and its first output."""

    layer: keras.Layer
    inputs: list[Tensor]
    mask: Tensor | None
    output: Tensor


def _parts(layer: keras.Layer) -> list[keras.Layer]:
    """The innermost layers. Those that run along time count as one, whatever they hold."""
    inner = [] if isinstance(layer, _WHOLE) else private.sublayers(layer)
    return list(dict.fromkeys(part for child in inner for part in _parts(child))) or [layer]


@contextlib.contextmanager
def noting_calls(
    watch: Watch, replace: Callable[[int, Tensor], Tensor] = lambda _, output: output
) -> Iterator[list[Call]]:
    """The calls of the watched model's layers, in order. `replace` may swap the nth's output."""
    calls: list[Call] = []

    def noted(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        inputs = list(filter(ops.is_tensor, tree.flatten((args, list(kwargs.values())))))
        if not (inputs and watch.can_see()):
            return output
        output = replace(len(calls), output)
        mask = tree.flatten(kwargs.get("mask"))[0]
        mask = private.attached_mask(inputs[0]) if mask is None else mask
        if isinstance(layer, layers.Masking | layers.Embedding):
            mask = layer.compute_mask(inputs[0], None)
        calls.append(Call(layer, inputs, mask, tree.flatten(output)[0]))
        return output

    with contextlib.ExitStack() as stack:
        for layer in _parts(watch.model):
            stack.enter_context(private.around_calls(layer, functools.partial(noted, layer)))
        yield calls


def _vectorizers(model: keras.Layer) -> list[keras.Layer]:
    """The layers that turn a text into a sequence of tokens."""
    found = [layer for layer in _parts(model) if isinstance(layer, layers.TextVectorization)]
    return [layer for layer in found if layer.get_config()["output_mode"] == "int"]


def _stacked(earlier: np.ndarray | None, tokens: np.ndarray) -> np.ndarray:
    """Each batch of tokens is as wide as its longest text."""
    parts = [tokens] if earlier is None else [earlier, tokens]
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts])


@contextlib.contextmanager
def giving(model: keras.Layer, tokens: dict[str, Tensor]) -> Iterator[None]:
    """Make the `TextVectorization` layers that `tokens` names give those, whatever they read."""
    with contextlib.ExitStack() as stack:
        for layer in _vectorizers(model) if tokens else []:
            if (own := tokens.get(layer.name)) is not None:
                stack.enter_context(private.around_calls(layer, lambda *_, own=own, **__: own))
        yield


@dataclasses.dataclass(frozen=True)
class Pass:
    """In NumPy: the model's outputs, the mask on each, and whichever calls were asked for."""

    outputs: list[np.ndarray]
    masks: list[np.ndarray | None]
    calls: dict[int, Call]


class Caller:
    """Runs a model on groups of examples. `structure` is that of its outputs, once it has run."""

    def __init__(self, model: keras.Layer, shapes: int) -> None:
        """`shapes` is how many shapes of example it will meet: each would be traced anew."""
        self.model = model
        self.structure: Any = None
        self._layers: list[keras.Layer] = []
        self._compiled = compiled_if_slow(model, self._call, static=(2, 3))
        self._repeated = compiled_if_slow(model, self._call, shapes <= _FEW_SHAPES, (2, 3))

    def run(self, group: Group, outputs: int = 1, masks_of: tuple[int, ...] = ()) -> Pass:
        """`masks_of` are the calls whose masks are wanted, by their order."""
        return self._in_batches(self._repeated, group, outputs, masks_of, any_length=False)

    def inspect(self, group: Group, any_length: bool = False) -> Pass:
        """A few examples, with every call. `any_length` overrules the shapes of `keras.Input`."""
        function = self._compiled if group.steps > _WORTH_TRACING else self._call
        with warnings.catch_warnings(action="ignore"):  # of inputs that the user never gave
            return self._in_batches(function, group, 1, None, any_length)

    def tokenised(self, group: Group) -> Group:
        """With the tokens that the model makes of its texts, so that they can be changed."""
        tokens: dict[str, np.ndarray] = {}
        for rows, count in batches(self.model, group) if _vectorizers(self.model) else []:
            for call in self.inspect(group[rows[:count]]).calls.values():
                if call.layer in _vectorizers(self.model):
                    tokens[call.layer.name] = _stacked(tokens.get(call.layer.name), call.output)
        return dataclasses.replace(group, tokens=tokens)

    def _in_batches(
        self,
        function: Callable[..., Any],
        group: Group,
        outputs: int,
        masks_of: tuple[int, ...] | None,
        any_length: bool,
    ) -> Pass:
        parts = []
        for rows, count in batches(self.model, group, outputs):
            x, tokens = as_tensors(take((group.x, group.tokens), rows))
            found = function(x, tokens, masks_of, any_length)
            parts.append(tree.map_structure(functools.partial(_new_rows, len(rows), count), found))
        values, masks, calls = concatenated(parts)
        return Pass(values, masks, {i: Call(self._layers[i], *call) for i, call in calls.items()})

    def _call(
        self, x: Any, tokens: dict[str, Tensor], masks_of: tuple[int, ...] | None, any_length: bool
    ) -> Any:
        model = self.model
        with undisturbed(model), Watch(model).active() as watch, contextlib.ExitStack() as stack:
            stack.enter_context(giving(model, tokens))
            calls = [] if masks_of == () else stack.enter_context(noting_calls(watch))
            if any_length:
                stack.enter_context(private.taking_any_shape(model))
            outputs = model(x, training=False)
        self.structure = tree.map_structure(lambda _: 0, outputs)
        self._layers = [call.layer for call in calls] or self._layers
        if masks_of is None:
            wanted = {i: (call.inputs, call.mask, call.output) for i, call in enumerate(calls)}
        else:
            wanted = {i: ([], calls[i].mask, None) for i in masks_of}
        values = tree.flatten(outputs)
        return values, list(map(private.attached_mask, values)), wanted


def _new_rows(size: int, count: int, tensor: Tensor | None) -> np.ndarray | None:
    """None for what isn't by example, such as an embedding of positions."""
    if tensor is None or not len(tensor.shape) or tensor.shape[0] != size:
        return None
    array = np.asarray(ops.convert_to_numpy(tensor))[:count]
    return array.astype("float32") if array.dtype.name in ("float16", "bfloat16") else array
