"""A pass over a batch, written down once as kernel calls and then replayed without Python.

A script names memory by *views*: offsets into arrays that only arrive with each replay. Its calls
are grouped into *tasks*, which any thread may take, and its tasks into *stages*, which run in turn.
"""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from keras_gates.compiler.cpu.codegen import jit
from keras_gates.compiler.cpu.codegen.jit import Kernel
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.moves import emit_copy
from keras_gates.compiler.cpu.runtime import memory, threads

_NOWHERE, _SCRATCH, _FIRST_NAMED = 0, 1, 2  # a word is a number plus the address of one of these


@dataclasses.dataclass(frozen=True)
class BufferView:
    """A matrix that starts `offset` bytes into an array, with rows `stride` elements apart."""

    array: int
    offset: int
    rows: int
    columns: int
    stride: int
    itemsize: int

    def part(
        self, row: int, rows: int, column: int = 0, columns: int | None = None
    ) -> "BufferView":
        offset = self.offset + (row * self.stride + column) * self.itemsize
        columns = self.columns if columns is None else columns
        return BufferView(self.array, offset, rows, columns, self.stride, self.itemsize)

    def band(self, column: int, columns: int) -> "BufferView":
        return self.part(0, self.rows, column, columns)

    def folded(self, columns: int) -> "BufferView":
        """The same elements of a matrix without gaps, in rows of another width."""
        rows = self.rows * self.columns // columns
        return BufferView(self.array, self.offset, rows, columns, columns, self.itemsize)


Argument = int | BufferView | None
Command = list[int]
Commands = list[Command]


class CommandBuffer:
    """`results` holds the shape of each array that a replay makes and returns.

    `sizes` holds how many elements of each named array its views cover.
    """

    def __init__(self, target: Target, dtype: str, threads: int) -> None:
        self.target, self.dtype, self.threads = target, dtype, threads
        self.itemsize = np.dtype(dtype).itemsize
        self.results: dict[str, tuple[int, ...]] = {}
        self.sizes: dict[str, int] = {}
        self._names: dict[str, int] = {}
        self._scratch_bytes = 0
        self._kernels: set[Kernel] = set()  # it calls them by address, so it keeps them alive
        self._tasks: list[tuple[int, Commands]] = []  # each after the number that it must wait for

    def given(self, name: str, rows: int = 0, columns: int = 0) -> BufferView:
        """A view of the array called `name`."""
        array = self._names.setdefault(name, _FIRST_NAMED + len(self._names))
        self.sizes[name] = rows * columns
        return BufferView(array, 0, rows, columns, columns, self.itemsize)

    def result(self, name: str, shape: tuple[int, ...]) -> BufferView:
        self.results[name] = shape
        return self.given(name, int(np.prod(shape[:-1])), shape[-1])

    def scratch(self, rows: int, columns: int, itemsize: int | None = None) -> BufferView:
        """Memory that lasts for one replay, and starts with no particular content."""
        view = BufferView(
            _SCRATCH, self._scratch_bytes, rows, columns, columns, itemsize or self.itemsize
        )
        self._scratch_bytes += memory.round_up(rows * columns * view.itemsize, memory.ALIGNMENT)
        return view

    def stage(self, tasks: Iterable[Commands]) -> None:
        """Add tasks that may run side by side, once all earlier ones are done."""
        earlier = len(self._tasks)
        self._tasks += [(earlier, task) for task in tasks if task]

    def call(self, kernel: Kernel, arguments: Mapping[str, Argument]) -> Command:
        """A view called `name` also supplies the argument `name_stride`."""
        self._kernels.add(kernel)
        words = [kernel.address, len(kernel.arguments)]
        for name in kernel.arguments:
            if name not in arguments and name.endswith("_stride"):
                view = arguments[name.removesuffix("_stride")]
                words += [_NOWHERE, view.stride if isinstance(view, BufferView) else 0]
            elif isinstance(value := arguments[name], BufferView):
                words += [value.array, value.offset]
            else:
                words += [_NOWHERE, int(value or 0)]
        return words

    def copy(
        self,
        out: BufferView,
        source: BufferView | None,
        *,
        add: bool = False,
        terms: int = 1,
        apart: int = 0,
        out_rows: BufferView | None = None,
        source_rows: BufferView | None = None,
    ) -> Command:
        """Copy or add as much as both views hold. No source means zeros.

        `out_rows` or `source_rows` lists the rows to take on that side. With `terms`, the source is
        the sum of that many like it, each `apart` elements after the last.
        """
        both = [out, source or out]
        listed = out_rows or source_rows
        return self.call(
            jit.shared(emit_copy, self.target, self.dtype),
            {"out": out, "source": source, "out_rows": out_rows, "source_rows": source_rows}
            | {"rows": listed.columns if listed else min(view.rows for view in both)}
            | {"columns": min(view.columns for view in both), "add": add}
            | {"terms": terms if source else 0, "apart": apart},
        )

    def clear(self, out: BufferView) -> Command:
        return self.copy(out, None)

    def finish(self) -> "CommandBuffer":
        """Lay the tasks out for `dispatch`: their count, a table of them, and their calls."""
        table, calls = [len(self._tasks)], list[int]()
        start = 1 + 3 * len(self._tasks)
        for waits_for, task in self._tasks:
            words = [word for call in task for word in call]
            table += [waits_for, start + len(calls), start + len(calls) + len(words)]
            calls += words
        self._words = np.array(table + calls, np.int64)
        self._address = self._words.ctypes.data
        self._tasks.clear()
        return self

    def nbytes(self) -> int:
        return self._words.nbytes

    def replay(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run on C-ordered arrays of exactly the shapes that the script was written for."""
        results = {name: memory.empty(shape, self.dtype) for name, shape in self.results.items()}
        scratch, named = memory.empty((self._scratch_bytes,), "uint8"), {**arrays, **results}
        addresses = [0, scratch.ctypes.data, *[named[name].ctypes.data for name in self._names]]
        threads.run(self._address, addresses, self.threads)
        return results
