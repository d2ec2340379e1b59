"""Kernels that only move numbers: between the callers' layouts and the kernels' own."""

import operator

from keras_gates.compiler.cpu.codegen.ir import I64, Array, Code, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target
from keras_gates.compiler.cpu.kernels.matmul import Matrix, panel_width


def emit_copy(target: Target, dtype: str) -> Code:
    """See `CommandBuffer.copy`."""
    code = Code("copy", target, dtype)
    columns = code.integer("columns")

    def row_of(name: str, row: Value) -> Array:
        index = Variable(row)
        with code.when(code.given(f"{name}_rows")):
            index.value = code.array(f"{name}_rows", I64)[row]
        return Matrix.argument(code, name).row(index.value)

    with code.loop(code.integer("rows")) as row:
        out, source = row_of("out", row), row_of("source", row)
        with code.when(~code.given("add") & ~code.given("terms")):
            code.map(columns, out, lambda: code.constant(0, code.vector))
        with code.loop(code.integer("terms")) as n:
            term, adds = source + n * code.integer("apart"), code.given("add") | (n > 0)
            with code.when(~adds):
                code.map(columns, out, lambda v: v, term)
            with code.when(adds):
                code.map(columns, out, operator.add, out, term)
    return code


def emit_pack(target: Target, dtype: str) -> Code:
    """Copy rows `begin` to `end` of a matrix, or their transpose, into panels.

    `begin` is a multiple of the vector length, and so is the depth of a panel.
    """
    code = Code("pack", target, dtype)
    source, panels = Matrix.argument(code, "source"), code.array("panels")
    rows, columns, depth = code.integer("rows"), code.integer("columns"), code.integer("depth")
    lanes, width = code.lanes, panel_width(target, dtype)

    def place(row: Value, column: Value) -> Value:
        return (column & -width) * depth + row * width + (column & (width - 1))

    with code.loop(code.integer("end"), code.integer("begin"), lanes) as top:
        with code.loop(columns, step=lanes) as column:
            part, count = source.from_column(column), (columns - column).at_most(lanes)
            with code.when(~code.given("transpose")):
                with code.loop((top + lanes).at_most(rows), start=top) as row:
                    panels[place(row, column)] = part.row(row).leading(count)
            with code.when(code.given("transpose")):
                square = [
                    part.row(top + n).leading((top + n < rows).pick(count, 0)) for n in range(lanes)
                ]
                for n, vector in enumerate(_transposed(square)):
                    panels[place(column + n, top)] = vector
    return code


def _transposed(square: list[Value]) -> list[Value]:
    """Interleaving the halves log₂ n times transposes n vectors of n lanes."""
    count, half = len(square), len(square) // 2
    woven = [lane // 2 + lane % 2 * count for lane in range(count)]
    for _ in range(count.bit_length() - 1):
        square = [
            square[n].shuffle(square[n + half], [lane + shift for lane in woven])
            for n in range(half)
            for shift in (0, half)
        ]
    return square
