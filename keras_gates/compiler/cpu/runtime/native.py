"""Emitted code that meets C: functions with its calling convention, and structs read by name."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from llvmlite import ir

from keras_gates.compiler.cpu.codegen import jit
from keras_gates.compiler.cpu.codegen.ir import I32, I64, POINTER, Array, Code, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target, host

T = TypeVar("T")
Word = ctypes.c_int64  # an integer, a size or an address

C_LIBRARY = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")


def words(*names: str) -> list[tuple[str, Any]]:
    """Fields for a `ctypes.Structure`."""
    return [(name, Word) for name in names]


def for_good(thing: T) -> T:
    """Never free it. Other threads may run native code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class CFunction(Code):
    """A function of `count` words, its `parameters`, that returns the word `result`."""

    def __init__(self, name: str, target: Target, count: int) -> None:
        self.signature = ir.FunctionType(I64, [POINTER] * count)
        super().__init__(name, target, "float32")
        self.parameters = [Array(self, raw, I64).address for raw in self.builder.function.args]
        self.result = Variable(self.index(0))

    def invoke(self, function: Any, *arguments: Any) -> Value:
        """Call a ctypes function, or the one at an address."""
        raws = [self.word(argument).raw for argument in arguments]
        kind = ir.FunctionType(I64, [I64] * len(raws)).as_pointer()
        callee = self.builder.inttoptr(self.word(function).raw, kind)
        return Value(self, self.builder.call(callee, raws))

    def invoke_int(self, function: Any, *arguments: Any) -> Value:
        """The same for one that returns a C `int`, which fills only half of a word."""
        return self.invoke(function, *arguments).convert("trunc", I32).convert("sext", I64)

    def word(self, thing: Any) -> Value:
        """An integer itself, or the address of anything else."""
        if isinstance(thing, Value | int):
            return self.index(thing)
        if isinstance(thing, Array | Struct):
            return thing.address
        return self.index(ctypes.cast(thing, ctypes.c_void_p).value or 0)

    def stack_words(self, count: Value) -> Array:
        """Memory until the function returns, of a size that is known only as it runs."""
        return self.pointer(
            Value(self, self.builder.ptrtoint(self.builder.alloca(I64, count.raw), I64))
        )

    def stack_struct(self, kind: type[ctypes.Structure], **fields: Any) -> "Struct":
        """A new struct. The fields that aren't given are zero."""
        struct = Struct(kind, self.local_array(I64, ctypes.sizeof(kind) // 8).address)
        for name, *_ in kind._fields_:
            setattr(struct, name, fields.get(name, 0))
        return struct

    @contextlib.contextmanager
    def search(self, table: ctypes.Array[Any], found: Variable) -> Iterator[Value]:
        """Loop over the addresses of the table's entries, for as long as `found` is 0."""
        entry = Variable(self.word(table))
        end = entry.value + ctypes.sizeof(table)
        with self.repeat_while(lambda: (entry.value < end) & found.value.equals(0)):
            yield entry.value
            entry.value += ctypes.sizeof(table) // len(table)

    def finish(self) -> str:
        self.builder.ret(self.result.value.raw)
        return str(self.module)


class Struct:
    """The struct at `address`. Its fields are attributes, at the offsets that ctypes gives them."""

    address: Value

    def __init__(self, kind: type[ctypes.Structure], address: Value) -> None:
        vars(self).update(_kind=kind, address=address)

    def __getattr__(self, name: str) -> Any:
        field, kind = self.field(name), dict(self._kind._fields_)[name]
        if issubclass(kind, ctypes.Structure):
            return Struct(kind, field.address)
        return field[0].convert("sext", I64)

    def __setattr__(self, name: str, value: Any) -> None:
        field = self.field(name)
        field[0] = self._code.word(value).convert("trunc", field.element)

    def field(self, name: str) -> Array:
        """Where a field lies, for atomic operations."""
        layout = getattr(self._kind, name)
        return self._code.pointer(self.address + layout.offset, ir.IntType(8 * layout.size))

    @property
    def _code(self) -> Any:
        return self.address.code


def compiled(emit: Callable[[Target], CFunction], count: int) -> Callable[..., int]:
    """The emitted function of `count` words, for Python to call without holding the GIL."""
    return ctypes.CFUNCTYPE(Word, *[Word] * count)(address_of(emit))


def address_of(emit: Callable[..., Code], *subject: Any) -> int:
    return jit.shared(emit, host(), *subject).address
