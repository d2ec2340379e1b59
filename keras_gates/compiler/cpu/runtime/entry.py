"""The native entry point that frameworks' graphs call: from a key and buffers to a run.

A call's *signature* lists the dtype and shape of each of its buffers. The first buffer is empty,
and its shape is the routine's key. A table holds the plans of the latest signatures. Only for a new
one is Python asked, which checks it and plans; so no pointer is used on a signature not checked.
"""

import ctypes
import itertools
import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from keras_gates.compiler.cpu.codegen.ir import Array, Value, Variable
from keras_gates.compiler.cpu.runtime import memory, native, queue
from keras_gates.compiler.cpu.runtime.callbacks import emit_callback
from keras_gates.compiler.cpu.runtime.commands import (
    FIRST_INPUT,
    INTEGER,
    SCRATCH,
    CommandBuffer,
    Shape,
)
from keras_gates.compiler.cpu.runtime.native import C_LIBRARY, CFunction, Struct, Word
from keras_gates.compiler.cpu.runtime.routine import Routine, planned

_PLANS = 512
_HASH_FACTOR = 0x5851F42D4C957F2D
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8  # kinds of error, in TensorFlow and XLA alike
_INTERRUPTED = native.for_good(ctypes.c_char_p(b"keras-gates was interrupted while planning."))
_NO_MEMORY = native.for_good(ctypes.c_char_p(b"keras-gates is out of memory."))

# An executable may run at any later time, so its routine is never forgotten.
_keys: dict[Routine, Shape] = {}
_routines: dict[Shape, Routine] = {}


def key_of(routine: Routine) -> np.ndarray:
    """A call's first buffer. Keys are random, so that one from another process names nothing."""
    key = _keys.setdefault(routine, (0, 1 + secrets.randbits(29), 1 + secrets.randbits(29)))
    _routines[key] = routine
    return np.empty(key, np.float32)


class Buffer(NamedTuple):
    """How emitted code reads one of a framework's buffers."""

    dtype: Value  # in the framework's numbering
    rank: Value
    size: Callable[[Value], Value]  # along an axis
    data: Value


class _Plan(ctypes.Structure):
    """An entry of the table. A caller makes it `busy` while it runs or replaces it.

    `error` is 0 or the address of a message. `results` is that of an array of `_Result`.
    """

    _fields_ = native.words(
        "busy", "hash", "signature", "length", "error",
        "commands", "threads", "scratch_bytes", "results", "result_count",
    )  # fmt: skip


class _Result(ctypes.Structure):
    _fields_ = native.words("rank", "shape", "bytes")


class Entry:
    """One framework's table of plans. `dtypes` gives the names of its numbers for them."""

    def __init__(self, dtypes: Mapping[int, str]) -> None:
        self._dtypes, self._table, self._turn = dtypes, (_Plan * _PLANS)(), (Word * 1)()
        self._referents: dict[int, object] = {}  # by plan, all that it points to
        self._take, self.give_back, self._lead = map(
            native.address_of, (memory.emit_take, memory.emit_give_back, queue.emit_lead)
        )
        native.for_good(self)

    def emit_call(
        self,
        code: CFunction,
        buffer: Callable[[Value], Buffer],
        inputs: Value,
        results: Value | Callable[[Value, Struct, Value], None],
        fail: Callable[[int, Value], None],
    ) -> None:
        """Run on `buffer(n)`, of which the first `inputs` are the key and the routine's inputs.

        `results` is the number of buffers that follow those. Or it is a function, and the results
        are allocated here and handed to it: results(index, result, block). An error goes to
        `fail(kind, message)`.
        """
        count = inputs if callable(results) else inputs + results
        plan = self._claim(code, *_signature(code, buffer, inputs, count))
        with code.when(plan.error > 0):
            fail(_INVALID_ARGUMENT, plan.error)
        with code.when(plan.error.equals(0)):
            addresses = code.stack_words(FIRST_INPUT + inputs + plan.result_count)
            blocks = addresses + (FIRST_INPUT + inputs - 1)
            with code.loop(count - 1) as n:
                addresses[FIRST_INPUT + n] = buffer(n + 1).data
            addresses[INTEGER] = code.index(0)
            addresses[SCRATCH] = code.invoke(self._take, plan.scratch_bytes)
            has_memory = Variable(addresses[SCRATCH] > 0)
            with code.loop(plan.result_count) as n:
                if callable(results):
                    blocks[n] = code.invoke(self._take, _result(plan, n).bytes)
                    has_memory.value &= blocks[n] > 0
                else:  # XLA's memory is fresh at each call
                    memory.ask_for_huge_pages(code, blocks[n], _result(plan, n).bytes)
            with code.when(has_memory.value):
                code.invoke(self._lead, plan.commands, plan.threads, addresses)
            with code.when(~has_memory.value):
                fail(_RESOURCE_EXHAUSTED, code.word(_NO_MEMORY))
            code.invoke(self.give_back, addresses[SCRATCH])
            if callable(results):
                with code.loop(plan.result_count) as n, code.when(blocks[n] > 0):
                    results(n, _result(plan, n), blocks[n])
        plan.field("busy").exchange(0, 0)

    def _claim(self, code: CFunction, signature: Array, length: Value) -> Struct:
        """The plan for a signature. Callers that come at once each get a copy of their own."""
        digest, found = Variable(code.index(0)), Variable(code.index(0))
        with code.loop(length) as n:
            digest.value = (digest.value + signature[n]) * _HASH_FACTOR
        with code.search(self._table, found) as address:
            plan = Struct(_Plan, address)
            with code.when(plan.field("hash").latest(0).equals(digest.value)):
                with code.when(plan.field("busy").replace(0, 0, 1)):
                    with code.when(plan.error.equals(0) & plan.length.equals(length)):
                        order = code.invoke_int(
                            C_LIBRARY.memcmp, plan.signature, signature, length * 8
                        )
                        found.value = order.equals(0).pick(address, 0)
                    with code.when(found.value.equals(0)):
                        plan.field("busy").exchange(0, 0)
        with code.repeat_while(lambda: found.value.equals(0)):  # replace the oldest idle plan
            turn = code.pointer(code.word(self._turn)).increment(0) % _PLANS
            plan = Struct(_Plan, code.word(self._table) + turn * ctypes.sizeof(_Plan))
            with code.when(plan.field("busy").replace(0, 0, 1)):
                plan.hash, plan.error, found.value = digest.value, _INTERRUPTED, plan.address
                emit_callback(code, self._fill, plan.address, signature.address, length)
        return Struct(_Plan, found.value)

    def _fill(self, address: int, signature: int, length: int) -> None:
        """Plan for a new signature. This is the only Python that a call can reach."""
        plan, words = _Plan.from_address(address), (Word * length).from_address(signature)[:]
        try:
            commands = self._checked(iter(words))
        except Exception as error:  # it can't pass through the framework's code
            message = ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode())
            self._referents[address], plan.error = message, ctypes.addressof(message)
            return
        kept, *shapes = [(Word * len(row))(*row) for row in (words, *commands.results)]
        table = (_Result * len(shapes))()
        for result, shape in zip(table, shapes, strict=True):
            result.rank, result.shape = len(shape), ctypes.addressof(shape)
            result.bytes = math.prod(shape) * commands.itemsize
        self._referents[address] = commands, kept, shapes, table
        plan.signature, plan.length = ctypes.addressof(kept), length
        plan.commands, plan.threads = commands.address, commands.threads
        plan.results, plan.result_count = ctypes.addressof(table), len(table)
        plan.scratch_bytes, plan.error = commands.scratch_bytes, 0

    def _checked(self, words: Iterator[int]) -> CommandBuffer:
        """The commands for a signature, which may list the results too."""
        inputs, dtypes, shapes = next(words), list[str](), list[Shape]()
        for dtype in words:
            dtypes.append(self._dtypes.get(dtype, "another dtype"))
            shapes.append(tuple(itertools.islice(words, next(words))))
        if shapes[0] not in _routines:
            raise LookupError(
                "This graph or executable holds keras-gates' fused engine, and was made by another "
                "process. Trace it again, or export the model with `model.export`."
            )
        commands = planned(_routines[shapes[0]], tuple(shapes[1:inputs]))
        commands.check_dtypes(dtypes[1:inputs])
        given = [*zip(dtypes[inputs:], map(math.prod, shapes[inputs:]), strict=True)]
        if given and given != [(commands.dtype, math.prod(shape)) for shape in commands.results]:
            raise ValueError(f"The results must be {commands.results}. Received {given}.")
        return commands


def _signature(
    code: CFunction, buffer: Callable[[Value], Buffer], inputs: Value, count: Value
) -> tuple[Array, Value]:
    """The number of inputs, and each buffer's dtype, rank and sizes. Also returns its length."""
    length = Variable(code.index(1))
    with code.loop(count) as n:
        length.value += buffer(n).rank + 2
    signature, end = code.stack_words(length.value), Variable(code.index(1))
    signature[0] = inputs
    with code.loop(count) as n:
        dtype, rank, size, _ = buffer(n)
        signature[end.value], signature[end.value + 1] = dtype, rank
        with code.loop(rank) as axis:
            signature[end.value + 2 + axis] = size(axis)
        end.value += rank + 2
    return signature, length.value


def _result(plan: Struct, index: Value) -> Struct:
    return Struct(_Result, plan.results + index * ctypes.sizeof(_Result))
