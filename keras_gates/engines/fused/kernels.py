"""Compiled kernels, each built at its first use.

Those that all cells share last as long as the process; a cell's own, while a script calls them.
"""

import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from keras_gates.compiler.cpu.codegen.ir import Code
from keras_gates.compiler.cpu.codegen.jit import Kernel
from keras_gates.compiler.cpu.kernels.matmul import emit_matmul
from keras_gates.compiler.cpu.kernels.moves import emit_pack
from keras_gates.compiler.cpu.kernels.schedule import emit_schedule
from keras_gates.compiler.locks import fork_safe_lock
from keras_gates.engines.fused.backward import emit_backward
from keras_gates.engines.fused.forward import emit_forward

_Cache = MutableMapping[tuple[Any, ...], Kernel]
_shared: _Cache = {}
_of_cells: _Cache = weakref.WeakValueDictionary()

# Kernels call each other by address, so two threads must never each build one and drop either.
_compiling = fork_safe_lock()


def _kernel(cache: _Cache, emit: Callable[..., Code], *subject: Any) -> Kernel:
    with _compiling:
        if (kernel := cache.get((emit, *subject))) is None:
            kernel = cache[emit, *subject] = Kernel(emit(*subject))
    return kernel


matmul = functools.partial(_kernel, _shared, emit_matmul)
pack = functools.partial(_kernel, _shared, emit_pack)
schedule = functools.partial(_kernel, _shared, emit_schedule)
forward = functools.partial(_kernel, _of_cells, emit_forward)
backward = functools.partial(_kernel, _of_cells, emit_backward)
