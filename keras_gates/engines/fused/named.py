"""A command buffer whose buffers go by name."""

import math

from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.runtime.commands import BufferView, CommandBuffer, Shape

Shapes = dict[str, Shape]


class Named(CommandBuffer):
    def __init__(
        self, target: Target, dtype: str, threads: int, inputs: Shapes, results: Shapes
    ) -> None:
        super().__init__(target, dtype, threads, list(inputs.values()))
        self.views = {
            name: self.input(index, "bool" if name in ("mask", "cuts") else None)
            for index, name in enumerate(inputs)
        } | {name: self.result(shape) for name, shape in results.items()}

    def given(self, name: str, rows: int = 0, columns: int = 0) -> BufferView:
        view = self.views[name]
        return BufferView(view.buffer, 0, rows, columns, columns, view.itemsize)

    def made(self, name: str, shape: Shape) -> BufferView:
        return self.views.get(name) or self.scratch(math.prod(shape[:-1]), shape[-1])
