"""Turns emitted code into a function that Python calls without holding the GIL."""

import ctypes
from collections.abc import Callable, Hashable

import llvmlite.binding as llvm

from keras_gates.compiler.cpu.codegen.ir import Code
from keras_gates.compiler.locks import fork_safe_lock


def optimised(code: Code) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = code.target
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(code.finish())
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops are vectorised and tiled as emitted; these passes would only cost compile time.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module, machine


class Kernel:
    """A compiled function. It trusts its arguments: a routine's `plan` checks them."""

    def __init__(self, code: Code) -> None:
        self._engine = llvm.create_mcjit_compiler(*optimised(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(code.name)
        self.arguments = tuple(code.arguments)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def __call__(self, words: ctypes.Array[ctypes.c_int64]) -> None:
        self._function(words)


_compiling = fork_safe_lock()
_shared: dict[tuple[Hashable, ...], Kernel] = {}


def shared(emit: Callable[..., Code], *subject: Hashable) -> Kernel:
    """The kernel that `emit(*subject)` describes, built at its first use and kept for good."""
    with _compiling:  # kernels call each other by address, so there must never be two of one
        if (emit, *subject) not in _shared:
            _shared[emit, *subject] = Kernel(emit(*subject))
    return _shared[emit, *subject]
