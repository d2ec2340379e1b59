"""The kernels that run a script's tasks, on the calling thread and on workers beside it.

Threads claim tasks from a shared counter, so a worker that wakes late, or never, only leaves more
to the others. Which thread runs a task has no bearing on the result.
"""

import ctypes
import os

import llvmlite.binding as llvm

from keras_gates.compiler.cpu.codegen.ir import I32, I64, Array, Code, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target

# The words of a job. Its workers' mailboxes follow, and then the addresses of its arrays.
SCRIPT, WORKERS, CLAIMED, DONE, MAILBOXES = range(5)
# The words of a mailbox.
LOCK, SIGNALLED, STATE, JOB = range(4)
_IDLE, _POSTED, _RUNNING = range(3)

_MOST_ARGUMENTS = 256

# Python's own locks work on every platform, and need no GIL.
_C_LIBRARY = ctypes.CDLL(None) if os.name == "posix" else ctypes.CDLL("kernel32")
for _name, _function in {
    "keras_gates_acquire": ctypes.pythonapi.PyThread_acquire_lock,
    "keras_gates_release": ctypes.pythonapi.PyThread_release_lock,
    "keras_gates_yield": _C_LIBRARY["sched_yield" if os.name == "posix" else "SwitchToThread"],
}.items():
    llvm.add_symbol(_name, ctypes.cast(_function, ctypes.c_void_p).value)


def emit_lead(target: Target) -> Code:
    """Run a job. It returns once the tasks are done and no worker can still read the job."""
    code = Code("lead", target, "float32")
    job = code.block
    with code.loop(job[WORKERS]) as n:
        mailbox = code.pointer(job[n + MAILBOXES])
        mailbox[JOB] = job.address
        mailbox.exchange(STATE, _POSTED)
        with code.when(mailbox.exchange(SIGNALLED, 1).equals(0)):
            code.call("keras_gates_release", [mailbox[LOCK].raw])
    _work(code, job)
    with code.loop(job[WORKERS]) as n:
        mailbox = code.pointer(job[n + MAILBOXES])
        mailbox.replace(STATE, _POSTED, _IDLE)
        with code.repeat_while(lambda: mailbox.latest(STATE).equals(_RUNNING)):
            _give_way(code)
    return code


def emit_serve(target: Target) -> Code:
    """A worker's whole life: sleep on the mailbox's lock, and join the job that is posted there."""
    code = Code("serve", target, "float32")
    mailbox = code.block
    with code.repeat_while(lambda: code.index(0).equals(0)):
        code.call("keras_gates_acquire", [mailbox[LOCK].raw, I32(1)], I32)
        mailbox.exchange(SIGNALLED, 0)
        with code.when(mailbox.replace(STATE, _POSTED, _RUNNING)):
            _work(code, code.pointer(mailbox[JOB]))
            mailbox.exchange(STATE, _IDLE)
    return code


def _work(code: Code, job: Array) -> None:
    script, addresses = code.pointer(job[SCRIPT]), job + (job[WORKERS] + MAILBOXES)
    task = Variable(job.increment(CLAIMED))
    with code.repeat_while(lambda: task.value < script[0]):
        waits_for, first, stop = (script[task.value * 3 + n] for n in (1, 2, 3))
        with code.repeat_while(lambda: job.latest(DONE) < waits_for):
            _give_way(code)
        word = Variable(first)
        with code.repeat_while(lambda: word.value < stop):
            word.value += _call(code, script + word.value, addresses)
        job.increment(DONE)
        task.value = job.increment(CLAIMED)


def _call(code: Code, call: Array, addresses: Array) -> Value:
    """Make one call of a script, and return how many words it took."""
    arguments, count = code.local_array(I64, _MOST_ARGUMENTS), call[1]
    with code.loop(count) as n:
        arguments[n] = addresses[call[n * 2 + 2]] + call[n * 2 + 3]
    code.call_with(call[0], arguments)
    return count * 2 + 2


def _give_way(code: Code) -> None:
    """On a crowded machine, the thread being waited for may need this very core."""
    code.call("keras_gates_yield", [], I32)
