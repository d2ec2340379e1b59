"""An op for TensorFlow's graphs, on its C API for plug-ins (tensorflow/c/ops.h and kernels.h)."""

import ctypes

from keras_gates.compiler.cpu.codegen.ir import Value
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.runtime import native
from keras_gates.compiler.cpu.runtime.entry import Buffer, Entry
from keras_gates.compiler.cpu.runtime.native import CFunction, Struct

OP_TYPE = "KerasGates"

_DTYPES = {1: "float32", 2: "float64", 10: "bool"}


def register(library: ctypes.CDLL) -> None:
    """Define the op in TensorFlow's library, with a kernel for CPUs."""

    def call(name: str, *arguments: object) -> int:
        prototype = ctypes.CFUNCTYPE(native.Word, *[ctypes.c_void_p] * len(arguments))
        return prototype((name, library))(*arguments)

    name, entry = OP_TYPE.encode(), Entry(_DTYPES)
    compute = native.address_of(_emit_compute, library, entry)
    status, op = call("TF_NewStatus"), call("TF_NewOpDefinitionBuilder", name)
    call("TF_OpDefinitionBuilderAddAttr", op, b"Tin: list(type)")
    call("TF_OpDefinitionBuilderAddAttr", op, b"Tout: list(type)")
    call("TF_OpDefinitionBuilderAddInput", op, b"inputs: Tin")
    call("TF_OpDefinitionBuilderAddOutput", op, b"results: Tout")
    unknown_shapes = library.TF_ShapeInferenceContextSetUnknownShape
    call("TF_OpDefinitionBuilderSetShapeInferenceFunction", op, unknown_shapes)
    call("TF_RegisterOpDefinition", op, status)
    kernel = call("TF_NewKernelBuilder", name, b"CPU", None, compute, None)
    call("TF_RegisterKernelBuilder", name, kernel, status)
    call("TF_DeleteStatus", status)


def _emit_compute(target: Target, library: ctypes.CDLL, entry: Entry) -> CFunction:
    """compute(kernel, context). Its results are recycled blocks, which the tensors give back."""
    code = CFunction("tensorflow_op", target, 2)
    context, status = code.parameters[1], code.invoke(library.TF_NewStatus)
    inputs = code.invoke_int(library.TF_NumInputs, context)
    tensors = code.stack_words(inputs)

    def buffer(n: Value) -> Buffer:
        return Buffer(
            code.invoke_int(library.TF_TensorType, tensors[n]),
            code.invoke_int(library.TF_NumDims, tensors[n]),
            lambda axis: code.invoke(library.TF_Dim, tensors[n], axis),
            code.invoke(library.TF_TensorData, tensors[n]),
        )

    def fail(kind: int, message: Value) -> None:
        code.invoke(library.TF_SetStatus, status, kind, message)
        code.invoke(library.TF_OpKernelContext_Failure, context, status)

    def hand_over(index: Value, result: Struct, block: Value) -> None:
        dtype = code.invoke_int(library.TF_ExpectedOutputDataType, context, index)
        layout = dtype, result.shape, result.rank, block, result.bytes
        tensor = code.invoke(library.TF_NewTensor, *layout, entry.give_back, 0)
        code.invoke(library.TF_SetOutput, context, index, tensor, status)
        code.invoke(library.TF_DeleteTensor, tensor)

    with code.loop(inputs) as n:
        code.invoke(library.TF_GetInput, context, n, tensors + n, status)
    entry.emit_call(code, buffer, inputs, hand_over, fail)
    with code.loop(inputs) as n:
        code.invoke(library.TF_DeleteTensor, tensors[n])
    code.invoke(library.TF_DeleteStatus, status)
    return code
