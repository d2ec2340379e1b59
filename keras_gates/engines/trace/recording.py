"""One run of a cell's step on tracers."""

import contextlib
import dataclasses
import numbers
from typing import Any, NoReturn

import keras
import numpy as np

from keras_gates.cells.recurrence import Recurrence, listening
from keras_gates.compiler import graph
from keras_gates.compiler.analysis import Activation
from keras_gates.compiler.graph import Shape, leaf
from keras_gates.compiler.step import Step
from keras_gates.engines.trace.operations import ACTIVATIONS, OPERATIONS
from keras_gates.engines.trace.tracer import Tracer
from keras_gates.errors import InputError
from keras_gates.framework import backends, private
from keras_gates.framework.interception import intercepting
from keras_gates.framework.private import Tensor


class Untraceable(Exception):
    """The step does something that a graph can't hold. The message says what."""


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A cell's step, as a graph and the values that go with it.

    Attributes:
        constants: the Python numbers in the step, of which there is at least one.
        captured: the variables, arrays and tensors that it read beside its arguments. They are
            the step's last weights, after those of the `Recurrence`.
    """

    step: Step
    constants: np.ndarray
    captured: list[Any]
    activations: list[Activation]

    def weights(self, recurrence: Recurrence) -> list[Tensor]:
        captured = (backends.read(value, self.step.dtype) for value in self.captured)
        return [*recurrence.weights, *captured]


def record(recurrence: Recurrence) -> Recording:
    """Raises `Untraceable`."""
    trace = _Trace(backends.dtype_of(recurrence.kernel))
    try:
        with trace.cleanups, listening(None), backends.with_gradients(), intercepting(trace):
            recording = trace.run(recurrence)
    except Exception as error:  # a real mistake is raised again by the loop
        if isinstance(error, InputError) and not trace.refusal:
            raise
        raise Untraceable(trace.refusal or _reason_for(error)) from error
    if trace.refusal:  # which the cell's own code caught
        raise Untraceable(trace.refusal)
    return recording


def _reason_for(error: Exception) -> str:
    if "KerasTensor" in str(error) or "Tracer" in str(error):
        return "it uses a value outside `keras.ops`, as an `if`, dropout or a custom gradient does"
    cause = str(error).strip().partition("\n")[0]
    return f"tracing it raised {type(error).__name__} ({cause})"


class _Trace:
    def __init__(self, dtype: str) -> None:
        self.dtype, self.refusal, self.cleanups = dtype, "", contextlib.ExitStack()
        self.weights: list[Shape] = []
        self.dropout: list[int] = []
        self.constants: list[float] = []
        self.captured: dict[int, tuple[Any, Tracer]] = {}  # by id
        self.activations: list[Activation] = []

    def run(self, recurrence: Recurrence) -> Recording:
        traced = recurrence.mapped(self._weight, self._mask)
        features, shapes = recurrence.kernel.shape[0], recurrence.state_shapes
        x = Tracer(self, leaf("input", 0, (features,)), is_batched=True)
        old = [Tracer(self, leaf("state", n, shape), True) for n, shape in enumerate(shapes)]
        outputs, new = traced.shaped_step(traced.prepare(x), old)
        if not all(isinstance(part, Tracer) and part.is_batched for part in (*outputs, *new)):
            self.refuse("it returns a value that doesn't follow from its arguments")
        nodes = [part.node for part in (*outputs, *new)]
        if not all(node.size for node in graph.in_order(nodes)):
            self.refuse("it computes with an empty array")
        recurrent = traced.recurrent_kernel
        step = Step(
            self.dtype,
            features,
            new_states=tuple(nodes[len(outputs) :]),
            outputs=tuple(nodes[: len(outputs)]),
            weights=tuple(self.weights),
            dropout=tuple(self.dropout),
            constants=len(self.constants),
            recurrent_kernel=None if recurrent is None else recurrent.node.label[1],
        )
        captured = [value for value, _ in self.captured.values()]
        return Recording(step, np.array(self.constants or [0.0]), captured, self.activations)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Untraceable(reason)

    def side_effect(self, what: str) -> None:
        self.refuse(f"it {what}")

    def for_each_example(self, row: Tensor) -> Tracer:
        own = self.lift(row).squeezed(0)
        return Tracer(self, own.node, is_batched=True, is_bool=own.is_bool)

    def operation(self, operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.Layer):
            return self._layer(operation, *args, **kwargs)
        kind, name = type(operation), type(operation).__name__
        if name not in OPERATIONS or not kind.__module__.startswith("keras."):
            self.refuse(f"it uses {name}, which is not among the ops of the kernels")
        result = OPERATIONS[name](operation, *args, **kwargs)
        if name in ACTIVATIONS:
            self.activations.append(Activation(args[0].node, result.node, ACTIVATIONS[name]))
        return result

    def _layer(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        self.cleanups.enter_context(private.forgetting_symbolic_calls(layer))
        if layer.activity_regularizer:
            self.refuse("it adds a loss")
        if layer.quantization_mode or layer.compute_dtype != self.dtype:
            self.refuse(f'its layer "{layer.name}" is quantised, or has another dtype')
        return layer.call(*args, **kwargs)

    def lift(self, value: Any) -> Tracer:
        if not backends.takes_gradients():
            self.refuse("it has a custom gradient, or turns gradients off")
        if isinstance(value, Tracer):
            return value if value.trace is self else self.refuse("it reads a value of a past call")
        if isinstance(value, numbers.Real | np.bool_):
            self.constants.append(float(value))
            constant = leaf("constant", len(self.constants) - 1)
            return Tracer(self, constant, False, isinstance(value, bool | np.bool_))
        if isinstance(value, list | tuple):
            value = np.array(value)
        if id(value) not in self.captured:
            self.captured[id(value)] = value, self._captured(value)
        return self.captured[id(value)][1]

    def _captured(self, value: Any) -> Tracer:
        dtype = backends.dtype_of(value)
        is_cast = isinstance(value, np.ndarray | keras.Variable) or "float" not in dtype
        if "complex" in dtype or not (is_cast or dtype == self.dtype):
            self.refuse(f"it computes in {dtype} beside {self.dtype}")
        return self._weight(value).as_bool(dtype == "bool")

    def _weight(self, tensor: Tensor) -> Tracer:
        if not all(isinstance(length, int) for length in tensor.shape):
            self.refuse("it reads a tensor of unknown shape beside its arguments")
        self.weights.append(shape := tuple(tensor.shape))
        return Tracer(self, leaf("weight", len(self.weights) - 1, shape), is_batched=False)

    def _mask(self, tensor: Tensor) -> Tracer:
        self.dropout.append(width := tensor.shape[-1])
        return Tracer(self, leaf("dropout", len(self.dropout) - 1, (width,)), is_batched=True)
