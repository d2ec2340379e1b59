"""Runs a command buffer's tasks, on the calling thread and on workers beside it.

Threads claim tasks from a shared counter, so a worker that wakes late, or never, only leaves more
to the others. Which thread runs a task has no bearing on the result.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable

import llvmlite.binding as llvm

from keras_gates.compiler.cpu.codegen.ir import I32, I64, Array, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.runtime import native, threads
from keras_gates.compiler.cpu.runtime.callbacks import emit_callback
from keras_gates.compiler.cpu.runtime.native import C_LIBRARY, CFunction, Struct, Word

MOST_ARGUMENTS = 1024  # of one kernel
_MOST_WORKERS = 1024  # of all callers together
_IDLE, _POSTED, _RUNNING = range(3)


class _Job(ctypes.Structure):
    """One run. `claimed` and `done` count its tasks."""

    _fields_ = native.words("commands", "buffers", "claimed", "done")


class _Worker(ctypes.Structure):
    """A thread that sleeps on `lock`, until the caller that has made it `busy` posts a `job`."""

    _fields_ = native.words(
        "busy", "lock", "signalled", "state", "job", "thread_id", "avoided_core"
    )


_workers = native.for_good((_Worker * _MOST_WORKERS)())
if hasattr(os, "register_at_fork"):  # a child inherits the table, but not the threads
    os.register_at_fork(after_in_child=lambda: ctypes.memset(_workers, 0, ctypes.sizeof(_workers)))

# Python's own locks work on every platform, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(Word)(("PyThread_allocate_lock", ctypes.pythonapi))
_yield = C_LIBRARY.sched_yield if os.name == "posix" else ctypes.CDLL("kernel32").SwitchToThread
llvm.add_symbol("keras_gates_yield", ctypes.cast(_yield, ctypes.c_void_p).value)


def run(commands: int, thread_count: int, buffers: list[int]) -> None:
    """Run the commands at this address, on the buffers at these."""
    addresses = (Word * len(buffers))(*buffers)
    _lead()(commands, thread_count, ctypes.addressof(addresses))


@functools.cache
def _lead() -> Callable[[int, int, int], int]:
    return native.compiled(emit_lead, 3)


def _start(address: int) -> None:
    """Give a worker its thread, which lives in `serve` and so never asks for the GIL."""
    worker = _Worker.from_address(address)
    if not worker.lock:
        worker.lock, worker.signalled, worker.avoided_core = _new_lock(), 1, -1  # it starts free
    serve = native.compiled(emit_serve, 1)
    thread = threading.Thread(target=serve, args=[address], name="keras-gates", daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can be had, so the others do its share
        thread.start()
        worker.thread_id = thread.native_id


def emit_lead(target: Target) -> CFunction:
    """lead(commands, threads, buffers). It returns once no worker can still read the job."""
    code = CFunction("lead", target, 3)
    commands, thread_count, buffers = code.parameters
    job = code.stack_struct(_Job, commands=commands, buffers=buffers)
    workers = code.stack_words(thread_count)
    with code.loop(thread_count - 1) as n:
        workers[n] = _claim_worker(code)
        with code.when(workers[n] > 0):
            _post(code, Struct(_Worker, workers[n]), job)
    _work(code, job)
    with code.loop(thread_count - 1) as n, code.when(workers[n] > 0):
        worker = Struct(_Worker, workers[n])
        worker.field("state").replace(0, _POSTED, _IDLE)
        with code.repeat_while(lambda: worker.field("state").latest(0).equals(_RUNNING)):
            give_way(code)
        worker.field("busy").exchange(0, 0)
    return code


def emit_serve(target: Target) -> CFunction:
    """serve(worker), for good: sleep on its lock, and join the job that is posted."""
    code = CFunction("serve", target, 1)
    worker = Struct(_Worker, code.parameters[0])
    with code.repeat_while(lambda: code.index(0).equals(0)):
        code.invoke(ctypes.pythonapi.PyThread_acquire_lock, worker.lock, 1)
        worker.field("signalled").exchange(0, 0)
        with code.when(worker.field("state").replace(0, _POSTED, _RUNNING)):
            _work(code, Struct(_Job, worker.job))
            worker.field("state").exchange(0, _IDLE)
    return code


def give_way(code: CFunction) -> None:
    """On a crowded machine, the thread being waited for may need this very core."""
    code.call("keras_gates_yield", [], I32)


def _claim_worker(code: CFunction) -> Value:
    """The address of a worker that no other caller has, or 0."""
    found = Variable(code.index(0))
    with code.search(_workers, found) as address:
        with code.when(Struct(_Worker, address).field("busy").replace(0, 0, 1)):
            found.value = address
    return found.value


def _post(code: CFunction, worker: Struct, job: Struct) -> None:
    with code.when(worker.thread_id.equals(0)):
        emit_callback(code, _start, worker.address)
    with code.when(worker.thread_id > 0):
        threads.keep_off_this_core(code, worker)
        worker.job = job
        worker.field("state").exchange(0, _POSTED)
        with code.when(worker.field("signalled").exchange(0, 1).equals(0)):
            code.invoke(ctypes.pythonapi.PyThread_release_lock, worker.lock)


def _work(code: CFunction, job: Struct) -> None:
    commands, buffers = code.pointer(job.commands), code.pointer(job.buffers)
    task = Variable(job.field("claimed").increment(0))
    with code.repeat_while(lambda: task.value < commands[0]):
        waits_for, first, stop = (commands[task.value * 3 + n] for n in (1, 2, 3))
        with code.repeat_while(lambda: job.field("done").latest(0) < waits_for):
            give_way(code)
        word = Variable(first)
        with code.repeat_while(lambda: word.value < stop):
            word.value += _call(code, commands + word.value, buffers)
        job.field("done").increment(0)
        task.value = job.field("claimed").increment(0)


def _call(code: CFunction, command: Array, buffers: Array) -> Value:
    """Run one command, and return its length in words."""
    arguments, count = code.local_array(I64, MOST_ARGUMENTS), command[1]
    with code.loop(count) as n:
        arguments[n] = buffers[command[n * 2 + 2]] + command[n * 2 + 3]
    code.call_with(command[0], arguments)
    return count * 2 + 2
