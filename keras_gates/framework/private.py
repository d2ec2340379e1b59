"""Every private name of Keras and TensorFlow that this package leans on.

They move between minor releases, so each one has a test in tests/test_private.py.
"""

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src import backend
from keras.src.activations import activations
from keras.src.backend.common import global_state, variables
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.backend.common.masking import get_keras_mask
from keras.src.layers.merging import base_merge
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell as DropoutRNNCell
from keras.src.ops.node import KerasHistory

from keras_gates.framework.patching import never, patch
from keras_gates.framework.threads import overridden_in_this_thread

Tensor = Any  # of whichever backend is in use

scan = backend.rnn.rnn
attached_mask = get_keras_mask
VARIABLE = variables.Variable  # which each backend's subclasses
BACKEND_NUMPY = backend.ops.numpy  # where `keras.ops.zeros` and its like end up

_EXPORTERS = ("keras.src.export.", "tensorflow.lite.", "tensorflow.python.saved_model.", "tf2onnx.")
_TRAINER = "keras.src.backend.tensorflow.trainer"
_TRAINER_STEPS = ("one_step_on_data", "one_step_on_data_distributed", "_maybe_symbolic_build")

# The methods that Keras runs on the way to a layer's `call`, and those that make an LSTM's step.
CALL_PATH = ("__call__", "_dispatch_call")
LSTM_STEP = ("_compute_carry_and_output", "_compute_carry_and_output_fused")


def sublayers(layer: Any, recursive: bool = False) -> list[Any]:
    return layer._flatten_layers(include_self=False, recursive=recursive)


def takes_training(layer: Any) -> bool:
    return isinstance(layer, keras.Layer) and layer._call_has_training_arg


def takes_mask(layer: keras.Layer) -> bool:
    return layer._call_has_mask_arg


def in_training_call() -> bool:
    """Whether the layer being called is training, even if its own code doesn't pass that on."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context is not None and bool(context.get_value("training"))


def clear_dropout_masks(layer: Any) -> None:
    layer._maybe_reset_dropout_masks(layer.cell)


def has_cudnn(layer: Any) -> bool:
    """Whether a stock LSTM or GRU with this layer's settings would run on cuDNN."""
    if not getattr(layer, "use_cudnn", False) or layer.cell.recurrent_dropout:
        return False
    cell = layer.cell
    settings = (cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias)
    return getattr(cell, "reset_after", True) and backend.rnn.cudnn_ok(*settings)


def joint_kernel_switches(model: Any) -> list[tuple[Any, str]]:
    """The methods by which `Bidirectional` decides to pass both layers by, for one cuDNN call."""
    layers = [model, *sublayers(model, recursive=True)]
    return [
        (layer, f"_can_attempt_fused_{kind}")
        for layer in layers
        if isinstance(layer, keras.layers.Bidirectional)
        for kind in ("lstm", "gru")
    ]


def storage(variable: Any) -> Any:
    """The backend's own variable or array, uncast."""
    return variable._value


def skip_gradient_sum(optimizer: Any) -> None:
    """For an optimiser that is given gradients already summed over the devices."""
    patch(optimizer, "_all_reduce_sum_gradients", list)


def skip_symbolic_build(model: Any) -> None:
    """Keras would build the model from the mean of the workers' batches, which it can't take."""
    patch(model, "_maybe_symbolic_build", lambda *_, **__: None)


def optimized_variables(optimizer: Any) -> list[Any]:
    return optimizer._trainable_variables


class _Computing(keras.DTypePolicy):
    def __init__(self, variable_dtype: str, compute_dtype: str) -> None:
        super().__init__(variable_dtype)
        self._compute_dtype = compute_dtype

    def convert_input(self, x: Any, autocast: bool, dtype: str) -> Any:
        """A `Sequential` asks for the dtype of its `Input`."""
        is_float = keras.backend.is_float_dtype(dtype)
        return super().convert_input(x, autocast, self.compute_dtype if is_float else dtype)


@contextlib.contextmanager
def computing_in(model: Any, dtype: str) -> Iterator[None]:
    """Make every layer compute in `dtype`, for this thread. Weights are cast when they are read."""
    with contextlib.ExitStack() as changes:
        for layer in [model, *sublayers(model, recursive=True)]:
            if keras.backend.is_float_dtype(layer.compute_dtype) and not layer.quantization_mode:
                policy = _Computing(layer.variable_dtype, dtype)
                changes.enter_context(overridden_in_this_thread(layer, "_dtype_policy", policy))
            functional = getattr(layer, "_functional", None) or layer
            if isinstance(functional, keras.Function):
                name, convert = "_convert_inputs_to_tensors", _converting(functional, dtype)
                changes.enter_context(overridden_in_this_thread(functional, name, convert))
        yield


def _converting(functional: Any, floats: str) -> Callable[[list[Any]], list[Tensor]]:
    """How a functional model would take its inputs, had those of floats been declared `floats`."""
    declared = [entry.dtype for entry in functional._inputs]
    dtypes = [floats if keras.backend.is_float_dtype(dtype) else dtype for dtype in declared]
    return lambda inputs: [
        None if x is None else keras.ops.convert_to_tensor(x, dtype)
        for x, dtype in zip(inputs, dtypes, strict=True)
    ]


def around_calls(
    layer: Any, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """In this thread, the layer's calls go to `wrapper(call, *args, **kwargs)`."""
    wrapped = functools.partial(wrapper, layer._dispatch_call)
    return overridden_in_this_thread(layer, "_dispatch_call", wrapped)


@contextlib.contextmanager
def taking_any_shape(model: Any) -> Iterator[None]:
    """In this thread, the shapes given to `keras.Input` aren't enforced."""
    with contextlib.ExitStack() as changes:
        for part in [model, *sublayers(model, recursive=True)]:
            if isinstance(part, keras.Model):
                check = "_assert_input_compatibility"
                changes.enter_context(overridden_in_this_thread(part, check, never))
        yield


def in_layer_scope(layer: Any) -> contextlib.AbstractContextManager[None]:
    """Read weights in the layer's compute dtype, as its own `call` would."""
    return AutocastScope(layer.compute_dtype)


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """Those of Keras' own losses, which only wrap a function."""
    return getattr(loss, "_fn_kwargs", {})


def logits_behind(output: Tensor) -> Tensor | None:
    """The argument of the Keras softmax or sigmoid that `output` came from."""
    return getattr(output, "_keras_logits", None)


def _frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _callers() -> Iterator[tuple[str, str]]:
    for frame in _frames():
        yield frame.f_globals.get("__name__") or "", frame.f_code.co_name


def initialising() -> str | None:
    """The kind of layer whose weight an initialiser is being asked for, in lower case.

    That is the names of its classes or, where Keras initialises after building, its own name.
    """
    name = None
    for frame in _frames():
        if frame.f_globals.get("__name__", "").startswith("keras.src."):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Layer) and frame.f_code.co_name == "add_weight":
                return " ".join(kind.__name__.lower() for kind in type(owner).__mro__)
            if isinstance(owner, keras.Variable) and name is None:
                name = owner.path.rpartition("/")[0].rpartition("/")[2].lower()
    return name


def mapped_over_unknown_length() -> bool:
    """Whether `TimeDistributed` is mapping this call over an axis of unknown length.

    It then takes as many slices as the batch has examples, however many the axis has.
    """
    mapping = False
    for module, function in _callers():
        if module == "keras.src.layers.rnn.time_distributed" and function == "call" and mapping:
            return True
        if module.startswith("keras.src."):
            mapping = function == "vectorized_map"
    return False


def called_for_unit_forget_bias() -> bool:
    """Whether an LSTM is asking its bias initialiser for the gates around the forget gate only."""
    return ("keras.src.layers.rnn.lstm", "bias_initializer") in _callers()


def called_for_dropout_masks() -> bool:
    """Whether a stack's cell is being stepped only to learn the shape of the next one's masks."""
    return ("keras.src.layers.rnn.rnn", "_maybe_config_dropout_masks") in _callers()


def tracer() -> str | None:
    """Who is tracing the current graph: "export", "keras" (fit, evaluate, predict) or neither.

    Nothing but the call stack tells an export from any other trace.
    """
    callers = set(_callers())
    modules = {module for module, _ in callers}
    if any(module.startswith(_EXPORTERS) for module in modules):
        return "export"
    # `fit` itself is also on the stack of whatever a callback traces. A replica has its own thread.
    in_step = any((_TRAINER, step) in callers for step in _TRAINER_STEPS)
    in_replica = {_TRAINER, "tensorflow.python.distribute.mirrored_run"} <= modules
    return "keras" if in_step or in_replica else None


def caches_in(dataset: Any) -> list[Any]:
    """The stages of a `tf.data` pipeline that `cache()` made."""
    from tensorflow.python.data.ops.cache_op import CacheDataset

    earlier = [cache for source in dataset._inputs() for cache in caches_in(source)]
    return [*earlier, dataset] if isinstance(dataset, CacheDataset) else earlier


def tracing_for_xla() -> bool:
    import tensorflow as tf
    from tensorflow.python.ops import control_flow_util

    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def on_tape(tensors: list[Tensor]) -> bool:
    """Whether an open gradient tape is following any of the tensors."""
    from tensorflow.python.eager import record

    return record.should_record_backprop(tensors)


def is_recording() -> bool:
    """Whether any gradient tape or forward accumulator is at work in this thread."""
    from tensorflow.python.eager import record

    return record.could_possibly_record()


def apart_from_forward_mode() -> contextlib.AbstractContextManager[None]:
    """Forward mode differentiates our backward pass, and meanwhile stops new tapes recording."""
    from tensorflow.python.eager import forwardprop_util

    return forwardprop_util.push_forwardprop_state()


@contextlib.contextmanager
def scratch_graph() -> Iterator[Any]:
    """A graph to read ops from, never to run. It is quicker than a `tf.function`, and leaves
    nothing behind: TensorFlow would keep each custom gradient, and so its graph, for good.
    """
    import tensorflow as tf
    from tensorflow.python.framework import func_graph, ops

    with tf.init_scope(), func_graph.FuncGraph("scratch").as_default() as graph:
        try:
            yield graph
        finally:
            for op in graph.get_operations():
                if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
                    ops._gradient_registry._registry.pop(op.get_attr("_gradient_op_type").decode())


def has_side_effects(graph: Any) -> bool:
    return any(op._is_stateful and op.type != "ReadVariableOp" for op in graph.get_operations())


def on_refused_arguments(handle: Callable[[Any, Any, Any], Any]) -> None:
    """Before a TensorFlow function raises for an argument's type, it asks `handle` for a result.

    That is called with (function, args, kwargs), and returns None to let it raise.
    """
    import tensorflow as tf

    dispatch = tf.__internal__.dispatch

    class Dispatcher(dispatch.GlobalOpDispatcher):  # type: ignore[name-defined]
        def handle(self, function: Any, args: Any, kwargs: Any) -> Any:
            result = handle(function, args, kwargs)
            return dispatch.OpDispatcher.NOT_SUPPORTED if result is None else result

    Dispatcher().register()


def mark_as_input(tensor: keras.KerasTensor) -> None:
    tensor._keras_history = KerasHistory(None, 0, 0)


@contextlib.contextmanager
def forgetting_symbolic_calls(layer: keras.Layer) -> Iterator[None]:
    """A layer keeps each symbolic call, as a part of some functional model."""
    count = len(layer._inbound_nodes)
    try:
        yield
    finally:
        del layer._inbound_nodes[count:]


@contextlib.contextmanager
def keeping_automatic_names() -> Iterator[None]:
    """Ops and layers draw their names from one count, so an op would rename a later layer."""
    counts = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", copy.copy(counts))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", counts)


def replace_backend_of_activations_and_layers(wrap: Callable[[Any], Any]) -> None:
    """In those of their modules that call the backend itself, and not `keras.ops`."""
    merging = ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
    kinds = [getattr(keras.layers, name) for name in (*merging, "Flatten", "Reshape")]
    for module in (activations, base_merge, *map(inspect.getmodule, kinds)):
        patch(module, "backend", wrap(backend))


def forbid_saving(reason: str) -> None:
    """Make `tf.saved_model.save` refuse the graph being traced, and any that calls it."""
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    if graph.building_function:
        graph.mark_as_unsaveable(reason)


def apply_op(op_type: str, **arguments: Any) -> list[Tensor]:
    """Add an op that has no Python wrapper to the graph being traced."""
    from tensorflow.python.framework import op_def_library

    return op_def_library.apply_op(op_type, **arguments)


def call_stablehlo(module: str, arguments: list[Tensor], dtypes: list[Any]) -> list[Tensor]:
    """In a TensorFlow graph for a CPU, call a module whose results are vectors of these dtypes."""
    from tensorflow.compiler.tf2xla.python import xla

    shapes = [[None]] * len(dtypes)
    return xla.call_module(
        arguments, version=9, module=module, platforms=["CPU"], Tout=dtypes, Sout=shapes
    )


def called_from(*packages: str) -> bool:
    return any(module.startswith(packages) for module, _ in _callers())


def torch_is_intercepted() -> bool:
    """Whether a transform of `torch.func`, or a tracer's dispatch mode, is watching every op."""
    import torch

    return torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0


def torch_has_storage(tensor: Tensor) -> bool:
    """False for the tensors that stand for a whole batch in a vectorised backward pass."""
    import torch

    return torch._C._has_storage(tensor)
