"""One call of a routine under TensorFlow: eagerly, as an op of a graph, or inside XLA."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_gates.compiler.cpu.runtime import entry, tensorflow_op, xla
from keras_gates.compiler.cpu.runtime.routine import Arithmetic, Routine, Sizes, run
from keras_gates.compiler.locks import fork_safe_lock
from keras_gates.framework import private
from keras_gates.framework.private import Tensor

IS_NATIVE = os.name == "posix"  # TensorFlow for Windows has no library for plug-ins to link to

_registering = fork_safe_lock()
_MLIR_TYPES = {tf.bool: "i1", tf.float32: "f32", tf.float64: "f64"}
_TENSORS = Arithmetic(
    maximum=lambda a, b: tf.maximum(_int64(a), _int64(b)),
    where=lambda holds, a, b: tf.where(holds, _int64(a), _int64(b)),
    isqrt=lambda n: _int64(tf.sqrt(tf.cast(n, tf.float64) + 0.5)),
)


def call(routine: Routine, inputs: list[Tensor], for_xla: bool) -> list[Tensor]:
    if tf.executing_eagerly():
        return [*map(_adopt, run(routine, [*map(np.asarray, inputs)]))]
    private.forbid_saving(
        "It was traced for training, and holds keras-gates' fused engine, which can't be "
        "saved. Export with `model.export`, pass the `tf.function` itself rather than a "
        'concrete one, or build the layer with engine="portable".'
    )
    shapes = routine.result_shapes([*map(_sizes, inputs)], _TENSORS)
    dtypes = [inputs[0].dtype] * len(shapes)
    if not IS_NATIVE:
        results = tf.numpy_function(lambda *a: run(routine, a), inputs, dtypes, stateful=False)
    elif for_xla:
        results = _custom_call([tf.constant(entry.key_of(routine)), *inputs], shapes, dtypes[0])
    else:
        results = _op([tf.constant(entry.key_of(routine)), *inputs], dtypes)
    for result, shape in zip(results := tf.nest.flatten(results), shapes, strict=True):
        result.set_shape([size if isinstance(size, int) else None for size in shape])
    return results


def _op(inputs: list[Tensor], dtypes: list[tf.DType]) -> list[Tensor]:
    with _registering:
        _register_op()
    return private.apply_op(tensorflow_op.OP_TYPE, inputs=inputs, Tout=dtypes)


def _custom_call(inputs: list[Tensor], shapes: list[Sizes], dtype: tf.DType) -> list[Tensor]:
    """XLA knows every size once it compiles. An empty tensor's width tells it each result's."""
    with _registering:
        _register_handler()
    full = [tf.convert_to_tensor([*map(_int64, shape)], tf.int64) for shape in shapes]
    carriers = [tf.zeros([_int64(0), tf.reduce_prod(shape)], dtype) for shape in full]
    types = [f"tensor<{'?x' * t.shape.rank}{_MLIR_TYPES[t.dtype]}>" for t in inputs]
    module = _module(types, _MLIR_TYPES[dtype], len(shapes))
    flat = private.call_stablehlo(module, [*inputs, *carriers], [dtype] * len(shapes))
    return [*map(tf.reshape, flat, full)]


def _module(input_types: list[str], real: str, count: int) -> str:
    """StableHLO that calls the handler for `count` flat results, each as long as its carrier."""
    inputs, carrier = {f"%input{n}": t for n, t in enumerate(input_types)}, f"tensor<?x?x{real}>"
    arguments = inputs | {f"%carrier{n}": carrier for n in range(count)}
    operands = inputs | {f"%shape{n}": "tensor<1xi32>" for n in range(count)}
    results = ", ".join([f"tensor<?x{real}>"] * count)
    shapes = "".join(
        f"""
        %size{n} = stablehlo.get_dimension_size %carrier{n}, dim = 1 : ({carrier}) -> tensor<i32>
        %shape{n} = stablehlo.reshape %size{n} : (tensor<i32>) -> tensor<1xi32>"""
        for n in range(count)
    )
    return f"""module attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func @main({", ".join(map(": ".join, arguments.items()))}) -> ({results}) {{ {shapes}
        %results:{count} = stablehlo.custom_call @{xla.CALL_TARGET}({", ".join(operands)}) {{
          api_version = 4 : i32, backend_config = {{}}, indices_of_shape_operands =
            dense<{[*range(len(inputs), len(operands))]}> : tensor<{count}xi64>
        }} : ({", ".join(operands.values())}) -> ({results})
        return {", ".join(f"%results#{n}" for n in range(count))} : {results}
      }}
    }}"""


@functools.cache
def _register_op() -> None:
    tensorflow_op.register(_library())
    tf.no_gradient(tensorflow_op.OP_TYPE)


@functools.cache
def _register_handler() -> None:
    xla.register(_library())


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))))


def _adopt(array: np.ndarray) -> Tensor:
    """The array as a tensor, without a copy."""
    if array.size:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)


def _sizes(tensor: Tensor) -> Sizes:
    return tuple(
        tf.shape(tensor, tf.int64)[axis] if size is None else size
        for axis, size in enumerate(tensor.shape)
    )


def _int64(size: int | Tensor) -> Tensor:
    return tf.cast(size, tf.int64)
