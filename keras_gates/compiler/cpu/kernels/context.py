"""What the forward and backward kernels share: the schedule, and the way to each region's rows.

A kernel runs steps `begin` to `end` of one shard (see `schedule`). Steps are taken in chunks, so
that the products which don't wait for the previous step are tall enough at any batch size.
"""

import dataclasses
from collections.abc import Iterator

from keras_gates.compiler.cpu.codegen.ir import I64, Array, Code, Value, Variable
from keras_gates.compiler.cpu.kernels.matmul import Matrix
from keras_gates.compiler.cpu.layout import Place
from keras_gates.compiler.cpu.program import LoweredBackward, LoweredForward


class KernelContext:
    def __init__(self, code: Code, lowered: LoweredForward | LoweredBackward) -> None:
        self.code, self.lowered, self.program = code, lowered, lowered.program
        self.length, self.begin = code.integer("length"), code.integer("begin")
        self.end = code.integer("end").at_most(code.array("steps", I64)[0])
        self.chunk_steps = code.integer("chunk_steps")

    def entries(self, first: Value, stop: Value) -> Value:
        """How many entries steps `first` to `stop` hold."""
        before = self.code.array("entries_before", I64)
        return before[stop] - before[first]

    def active(self, step: Value) -> Value:
        return self.entries(step, step + 1)

    def continuing(self, step: Value) -> Value:
        """How many rows have a later step in this call. For the rest, this is their last."""
        count = Variable(self.code.index(0))
        with self.code.when(step + 1 < self.end):
            count.value = self.active(step + 1)
        return count.value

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

    def outputs(self, step: Value) -> Iterator[tuple[Value, Array, Place]]:
        """Loop over where this step's output is shown, for each row and each part of it.

        Masked steps after it may repeat it. Without sequences, only the last position is shown.
        """
        code, sequences = self.code, self.code.given("sequences")
        outputs = Matrix(code.array("outputs"), self.program.step.output_size)
        with code.loop(self.active(step), sequences.pick(0, self.continuing(step))) as row:
            first, past_last = self.position(row, step), (self.example(row) + 1) * self.length
            stop = Variable(first + 1)
            with code.when(code.given("hold")):
                stop.value = self.position(row, step + 1).at_most(past_last)
            first = sequences.pick(first, past_last - 1)
            with code.loop(stop.value, first) as position:
                output = outputs.row(sequences.pick(position, self.example(row)))
                for index in self.program.stages.shown:
                    yield row, output, (part := self.program.old[index])
                    output += part.size

    def workspace(self, region: str) -> Matrix:
        """A region of this thread's own. One with a single row reads the same in every row."""
        has_rows = region in ("chunk", "step")
        return Matrix(self.code.array(region), self.lowered.regions[region].stride * has_rows)

    def carry(self, done: Value) -> tuple[Matrix, Matrix]:
        """The old and the new carry, after `done` steps: they take turns in two buffers."""
        code, is_odd = self.code, (done & 1).equals(1)
        addresses = code.integer("carry"), code.integer("spare_carry")
        old, new = (
            code.pointer(is_odd.pick(*pair), code.real) for pair in (addresses[::-1], addresses)
        )
        return Matrix(old, self.program.carry.stride), Matrix(new, self.program.carry.stride)

    def copy_carry(self, out: Matrix, source: Matrix, first: Value, stop: Value) -> None:
        with self.code.loop(stop, first) as row:
            width = self.code.index(self.program.carry.width)
            self.code.map(width, out.row(row), lambda v: v, source.row(row))

    def record(self, step: Value) -> Matrix:
        records = Matrix(self.code.array("record"), self.program.record.width)
        return records.from_row(self.entries(self.begin, step))


@dataclasses.dataclass(frozen=True)
class Rows:
    """The entries of steps `first` to `stop`, which a stage runs over. `stop` None is one step.

    `matrices` holds their rows of the regions that aren't at the start of the workspace.
    `upcoming` are records that will soon be read. `limit` takes only that many of a step's rows.
    """

    context: KernelContext
    first: Value
    stop: Value | None = None
    matrices: dict[str, Matrix] = dataclasses.field(default_factory=dict)
    upcoming: Matrix | None = None
    limit: Value | None = None

    @property
    def count(self) -> Value:
        return self.limit or self.context.entries(self.first, self.stop or self.first + 1)

    def matrix(self, place: Place) -> Matrix:
        region = place.region
        if region == "record":
            return self.context.record(self.first).from_column(place.offset)
        matrix = self.matrices.get(region) or self.context.workspace(region)
        return matrix.from_column(place.offset)

    def __iter__(self) -> Iterator["Row"]:
        """Emit a loop over the rows."""
        context, code = self.context, self.context.code
        if self.stop is None:
            with code.loop(self.count) as row:
                yield Row(self, row, row, self.first)
            return
        with code.loop(self.stop, self.first) as step, code.loop(context.active(step)) as row:
            yield Row(self, context.entries(self.first, step) + row, row, step)


@dataclasses.dataclass(frozen=True)
class Row:
    """Number `index` of `rows`, which is the shard's example number `row` at `step`."""

    rows: Rows
    index: Value
    row: Value
    step: Value

    def start(self, region: str) -> Array:
        context = self.rows.context
        code, step = context.code, context.program.step
        if region in ("input", "d_input"):
            return code.array(region) + context.source(self.row, self.step) * step.features
        if region.startswith("dropout"):
            width = step.dropout[int(region.removeprefix("dropout"))]
            return code.array(region) + context.example(self.row) * width
        return self.rows.matrix(Place(region, 0, (), ())).row(self.index)

    def __getitem__(self, place: Place) -> Array:
        return self.start(place.region) + place.offset
