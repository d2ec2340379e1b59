"""Calls from native code back into Python, which stop before the interpreter does.

JAX runs a call in the background, perhaps while the process exits. A thread that asked for the GIL
then would never return, and JAX would wait for it.
"""

import atexit
import contextlib
import ctypes
import os
import time
from collections.abc import Callable

from keras_gates.compiler.cpu.codegen.ir import I64, Value
from keras_gates.compiler.cpu.runtime.native import CFunction, Struct, Word, for_good, words


class _Gate(ctypes.Structure):
    _fields_ = words("closed", "entered", "left")


_gate = for_good(_Gate())


def emit_callback(code: CFunction, function: Callable[..., None], *arguments: Value) -> None:
    """Call `function` with the arguments as integers, unless the process is exiting.

    It must catch its own errors. Ctrl-C can't pass through native code either, so a function that
    is cut short is called once more, and the interrupt is then sent again for the caller to meet.
    """

    def call(finished: int, *values: int) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            function(*values)
            Word.from_address(finished).value = 1

    callback = for_good(ctypes.CFUNCTYPE(None, Word, *[Word] * len(arguments))(call))
    gate = Struct(_Gate, code.index(ctypes.addressof(_gate)))
    gate.field("entered").increment(0)
    with code.when(gate.field("closed").latest(0).equals(0)):
        finished = code.local_array(I64, 1)
        finished[0] = code.index(0)
        code.invoke(callback, finished.address, *arguments)
        with code.when(finished[0].equals(0)):
            code.invoke(callback, finished.address, *arguments)
            code.invoke(ctypes.pythonapi.PyErr_SetInterrupt)
    gate.field("left").increment(0)


class _Closer:
    """`atexit` drops it after the last handler has run, so that those may still call a model."""

    def __del__(self) -> None:
        _gate.closed = 1
        time.sleep(0)
        while _gate.left < _gate.entered:
            time.sleep(0.001)


atexit.register(id, _Closer())
if hasattr(os, "register_at_fork"):  # a child inherits the counts, but not the callers
    os.register_at_fork(after_in_child=lambda: setattr(_gate, "left", _gate.entered))
