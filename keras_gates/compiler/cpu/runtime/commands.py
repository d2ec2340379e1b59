"""Kernel calls, recorded once for one set of shapes and then run without Python.

A command is one kernel call. A task is a list of commands, which one thread runs in order. A stage
is a set of tasks that may run side by side, once every earlier stage is done.

Buffers arrive only with each run, so an argument is stored as (buffer index, byte offset). Index 0
means a plain integer and 1 the scratch memory. The inputs follow, and then the results.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from keras_gates.compiler.cpu.codegen import jit
from keras_gates.compiler.cpu.codegen.jit import Kernel
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.moves import emit_copy
from keras_gates.compiler.cpu.layout import round_up
from keras_gates.compiler.cpu.runtime import memory, queue
from keras_gates.compiler.graph import Shape

INTEGER, SCRATCH, FIRST_INPUT = range(3)


@dataclasses.dataclass(frozen=True)
class BufferView:
    """A matrix that starts `offset` bytes into a buffer, with rows `stride` elements apart."""

    buffer: int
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
        return BufferView(self.buffer, offset, rows, columns, self.stride, self.itemsize)

    def band(self, column: int, columns: int) -> "BufferView":
        return self.part(0, self.rows, column, columns)

    def folded(self, columns: int) -> "BufferView":
        """The same elements of a matrix without gaps, in rows of another width."""
        rows = self.rows * self.columns // columns
        return BufferView(self.buffer, self.offset, rows, columns, columns, self.itemsize)


Argument = int | BufferView | None
Command = list[int]
Commands = list[Command]


class CommandBuffer:
    """The commands for inputs of the shapes `inputs`. It keeps the kernels that it calls alive.

    Inputs and results are in C order. Their views have the last axis as columns, and all the others
    as rows.
    """

    def __init__(self, target: Target, dtype: str, threads: int, inputs: Sequence[Shape]) -> None:
        self.target, self.dtype, self.threads = target, dtype, threads
        self.itemsize = np.dtype(dtype).itemsize
        self.inputs = tuple(inputs)
        self.input_dtypes: dict[int, str] = {}  # of those that are read
        self.results: list[Shape] = []
        self.scratch_bytes = 0
        self._kernels: set[Kernel] = set()
        self._tasks: list[tuple[int, Commands]] = []  # each after the number that it must wait for

    def input(self, index: int, dtype: str | None = None) -> BufferView:
        """An input of the compute dtype, or of `dtype="bool"`. A run refuses any other."""
        dtype = self.input_dtypes[index] = dtype or self.dtype
        return _whole(FIRST_INPUT + index, self.inputs[index], dtype)

    def result(self, shape: Shape) -> BufferView:
        """The next result. It starts with no particular content."""
        buffer = FIRST_INPUT + len(self.inputs) + len(self.results)
        self.results.append(shape)
        return _whole(buffer, shape, self.dtype)

    def scratch(self, rows: int, columns: int, itemsize: int | None = None) -> BufferView:
        """Memory that lasts for one run, and starts with no particular content."""
        view = BufferView(
            SCRATCH, self.scratch_bytes, rows, columns, columns, itemsize or self.itemsize
        )
        self.scratch_bytes += round_up(rows * columns * view.itemsize, memory.ALIGNMENT)
        return view

    def stage(self, tasks: Iterable[Commands]) -> None:
        """Add tasks that may run side by side, once all earlier ones are done."""
        earlier = len(self._tasks)
        self._tasks += [(earlier, task) for task in tasks if task]

    def call(self, kernel: Kernel, arguments: Mapping[str, Argument]) -> Command:
        """A view called `name` also supplies the argument `name_stride`."""
        if len(kernel.arguments) > queue.MOST_ARGUMENTS:
            raise ValueError(f"A kernel can't take more than {queue.MOST_ARGUMENTS} arguments.")
        self._kernels.add(kernel)
        words = [kernel.address, len(kernel.arguments)]
        for name in kernel.arguments:
            if name not in arguments and name.endswith("_stride"):
                view = arguments[name.removesuffix("_stride")]
                words += [INTEGER, view.stride if isinstance(view, BufferView) else 0]
            elif isinstance(value := arguments[name], BufferView):
                words += [value.buffer, value.offset]
            else:
                words += [INTEGER, int(value or 0)]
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
        """Encode the tasks for `queue`: their count, a table of them, and their commands."""
        table, commands = [len(self._tasks)], list[int]()
        start = 1 + 3 * len(self._tasks)
        for waits_for, task in self._tasks:
            words = [word for command in task for word in command]
            table += [waits_for, start + len(commands), start + len(commands) + len(words)]
            commands += words
        self._words = np.array(table + commands, np.int64)
        self.address: int = self._words.ctypes.data
        self._tasks.clear()
        return self

    def nbytes(self) -> int:
        return self._words.nbytes

    def check_dtypes(self, dtypes: Sequence[str | np.dtype]) -> None:
        for index, dtype in self.input_dtypes.items():
            if dtypes[index] != dtype:
                raise TypeError(f"Input {index} must be {dtype}. Received {dtypes[index]}.")

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on arrays of exactly the shapes `inputs`, and return the results."""
        self.check_dtypes([array.dtype for array in arrays])
        results = [memory.empty(shape, self.dtype) for shape in self.results]
        scratch = memory.empty((self.scratch_bytes,), "uint8")
        buffers = [scratch, *map(np.ascontiguousarray, arrays), *results]
        queue.run(self.address, self.threads, [0, *[buffer.ctypes.data for buffer in buffers]])
        return results


def _whole(buffer: int, shape: Shape, dtype: str) -> BufferView:
    columns = shape[-1] if shape else 1
    return BufferView(buffer, 0, math.prod(shape[:-1]), columns, columns, np.dtype(dtype).itemsize)
