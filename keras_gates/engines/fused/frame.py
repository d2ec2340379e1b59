"""What the forward and backward kernels share: sizes, the schedule, and the way to each row.

A kernel runs steps `begin` to `end` of one shard (see `schedule`). An *entry* is one example at one
step. Steps are taken in chunks, so that the products which don't wait for the previous step are
tall enough to be efficient at any batch size.
"""

import operator

from keras_gates.compiler.cpu.codegen.ir import I64, Array, Code, Index, Value, Variable
from keras_gates.compiler.cpu.kernels.matmul import Matrix, multiply, panel_width
from keras_gates.engines.fused.program import Product, Program


class Frame:
    def __init__(self, code: Code, program: Program) -> None:
        self.code, self.program = code, program
        self.length, self.features = code.integer("length"), code.integer("features")
        self.units = code.integer("units")
        self.padded = code.integer("padded_units")  # whole vectors; the width of a slot
        self.begin = code.integer("begin")
        self.end = code.integer("end").at_most(code.array("steps", I64)[0])
        self.chunk_steps = code.integer("chunk_steps")
        self.constants = [code.array("constants")[n].splat() for n in range(program.constants)]

    def matrix(self, name: str) -> Matrix:
        return Matrix.argument(self.code, name)

    def repeated(self, name: str) -> Matrix:
        """One row, read as every row of a matrix."""
        return Matrix(self.code.array(name), 0)

    def entries(self, first: Value, stop: Value) -> Value:
        """How many entries steps `first` to `stop` hold."""
        before = self.code.array("entries_before", I64)
        return before[stop] - before[first]

    def active(self, step: Value) -> Value:
        return self.entries(step, step + 1)

    def example(self, row: Value) -> Value:
        return self.code.array("examples", I64)[row]

    def position(self, row: Value, step: Value) -> Value:
        """Where the row's `step`-th unmasked step lies, as example · length + time."""
        index = self.code.array("firsts", I64)[row] + step
        position = Variable(index)
        with self.code.when(self.code.given("positions")):
            position.value = self.code.array("positions", I64)[index]
        return position.value

    def source(self, row: Value, step: Value) -> Value:
        """The same in the input, whose time may run the other way."""
        position = self.position(row, step)
        mirrored = (self.example(row) * 2 + 1) * self.length - 1 - position
        return self.code.given("reverse").pick(mirrored, position)

    def output_span(self, row: Value, step: Value) -> tuple[Value, Value]:
        """The positions that show this step's output: masked steps after it may repeat it."""
        first = self.position(row, step)
        stop = Variable(first + 1)
        with self.code.when(self.code.given("hold")):
            stop.value = self.position(row, step + 1).at_most((self.example(row) + 1) * self.length)
        return first, stop.value

    def record(self, row: Value, step: Value) -> Array:
        """An entry's history: its slots, then the states that it started from."""
        width = self.padded * (self.program.slots + self.program.recorded_states)
        return self.code.array("history") + (self.entries(self.begin, step) + row) * width

    def vectors(self, array: Array, unit: Value, count: int) -> list[Value]:
        return [array.vector(self.padded * index + unit) for index in range(count)]

    def store(self, array: Array, unit: Value, vectors: list[Value]) -> None:
        for index, vector in enumerate(vectors):
            array[self.padded * index + unit] = vector

    def dropout_mask(self, name: str, index: int, row: Value, width: Value) -> Array:
        masks = Matrix(self.code.array(name), width)
        return masks.row(self.code.integer("batch") * index + self.example(row))

    def gather_inputs(self, first: Value, stop: Value) -> Matrix:
        """A chunk's inputs, with a row for each entry."""
        code, inputs = self.code, self.matrix("inputs")
        with code.loop(stop, start=first) as step, code.loop(self.active(step)) as row:
            x = code.array("x") + self.source(row, step) * self.features
            out = inputs.row(self.entries(first, step) + row)
            self._gather(x, self.features, out, row, "input_masks", self.program.input_masks)
        return inputs

    def gather_state(self, row: Value, h: Array, out: Array) -> None:
        self._gather(h, self.units, out, row, "recurrent_masks", self.program.recurrent_masks)

    def _gather(
        self, source: Array, width: Value, out: Array, row: Value, name: str, masks: int
    ) -> None:
        """Copy a product's operand, once through each dropout mask."""
        if not masks:
            self.code.map(width, out, lambda v: v, source)
        for index in range(masks):
            mask = self.dropout_mask(name, index, row, width)
            self.code.map(width, out + self.whole(width) * index, operator.mul, source, mask)

    def whole(self, count: Value) -> Value:
        """`count`, rounded up to whole vectors."""
        return (count + (self.code.lanes - 1)) & -self.code.lanes

    def operand(self, gathered: Matrix, product: Product, width: Value) -> Matrix:
        return gathered.from_column(self.whole(width) * product.operand)

    def slots(self, matrix: Matrix, product: Product) -> Matrix:
        return matrix.from_column(self.padded * product.slot)

    def times_weights(
        self, out: Matrix, start: Matrix, a: Matrix, name: str, shape: tuple[Index, Index, Index]
    ) -> None:
        """out = start + a · the packed weights called `name`."""
        width = panel_width(self.code.target, self.code.dtype)
        panels = Matrix(self.code.array(name), width)
        multiply(out, start, a, panels, shape, b_panel=self.code.index(shape[2]) * width)
