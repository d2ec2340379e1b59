"""The handler for XLA's foreign function interface, which JAX and TensorFlow share.

The structs are those of xla/ffi/api/c_api.h, in its versions 0.3 and 0.4, as far as they are used.
"""

import ctypes
import functools
from typing import Any

from keras_gates.compiler.cpu.codegen.ir import Value
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.runtime import native
from keras_gates.compiler.cpu.runtime.entry import Buffer, Entry
from keras_gates.compiler.cpu.runtime.native import CFunction, Struct, Word, words

CALL_TARGET = "keras_gates"

_DTYPES = {1: "bool", 11: "float32", 12: "float64"}
_METADATA_EXTENSION = 1
_HEAD = words("struct_size", "extension_start")
_Int = ctypes.c_int32


class _Version(ctypes.Structure):
    _fields_ = [*_HEAD, ("major", _Int), ("minor", _Int)]


class _Api(ctypes.Structure):
    _fields_ = [
        *_HEAD,
        ("version", _Version),
        *words(
            "internal_api", "error_create", "error_details", "error_destroy", "handler_register"
        ),
    ]


class _Buffer(ctypes.Structure):
    _fields_ = [*_HEAD, ("dtype", _Int), *words("data", "rank", "dims")]


class _Buffers(ctypes.Structure):
    _fields_ = [*_HEAD, *words("size", "types", "buffers")]


class _CallFrame(ctypes.Structure):
    _fields_ = [
        *_HEAD,
        *words("api", "ctx"),
        ("stage", _Int),
        ("args", _Buffers),
        ("rets", _Buffers),
    ]


class _Extension(ctypes.Structure):
    _fields_ = [*words("struct_size"), ("type", _Int), *words("next", "metadata")]


class _Metadata(ctypes.Structure):
    _fields_ = [*words("struct_size"), ("version", _Version), ("traits", _Int)]


class _ErrorArguments(ctypes.Structure):
    _fields_ = [*_HEAD, *words("message"), ("code", _Int)]


def _registration(version: _Version) -> Any:
    stages = ["instantiate", "prepare", "initialize", "execute"]
    if (version.major, version.minor) >= (0, 4):
        stages.append("record")

    class Arguments(ctypes.Structure):
        _fields_ = [
            *_HEAD,
            ("name", ctypes.c_char_p),
            ("name_length", Word),
            ("platform", ctypes.c_char_p),
            ("platform_length", Word),
            *words(*stages),
            ("traits", _Int),
        ]

    return Arguments(ctypes.sizeof(Arguments))


@functools.cache
def handler() -> int:
    """The handler's address."""
    return native.address_of(_emit_handler, Entry(_DTYPES))


def register(library: ctypes.CDLL) -> None:
    """Register the handler with the XLA in a library. JAX has a function of its own for this."""
    api = _Api.from_address(ctypes.CFUNCTYPE(Word)(("XLA_FFI_GetApi", library))())
    arguments = _registration(api.version)
    arguments.name, arguments.name_length = CALL_TARGET.encode(), len(CALL_TARGET)
    arguments.platform, arguments.platform_length = b"Host", len("Host")
    arguments.execute = handler()
    if ctypes.CFUNCTYPE(Word, Word)(api.handler_register)(ctypes.addressof(arguments)):
        raise RuntimeError("XLA refused to register keras-gates' handler.")


def _emit_handler(target: Target, entry: Entry) -> CFunction:
    """handler(frame), which returns an error or 0. XLA first calls it only to ask its version."""
    code = CFunction("xla_handler", target, 1)
    frame = Struct(_CallFrame, code.parameters[0])
    extension, inputs = Struct(_Extension, frame.extension_start), frame.args.size

    def buffer(n: Value) -> Buffer:
        table = (n < inputs).pick(frame.args.buffers, frame.rets.buffers - inputs * 8)
        found = Struct(_Buffer, code.pointer(table)[n])
        return Buffer(found.dtype, found.rank, code.pointer(found.dims).__getitem__, found.data)

    def fail(kind: int, message: Value) -> None:
        size = ctypes.sizeof(_ErrorArguments)
        error = code.stack_struct(_ErrorArguments, struct_size=size, message=message, code=kind)
        code.result.value = code.invoke(Struct(_Api, frame.api).error_create, error)

    with code.when(extension.address > 0), code.when(extension.type.equals(_METADATA_EXTENSION)):
        metadata = Struct(_Metadata, extension.metadata)
        metadata.version.major, metadata.version.minor, metadata.traits = 0, 1, 0
        code.builder.ret(code.index(0).raw)
    entry.emit_call(code, buffer, inputs, frame.rets.size, fail)
    return code
