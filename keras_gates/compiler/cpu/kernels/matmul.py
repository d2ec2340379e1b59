"""The matrix product that all cells' kernels call.

A BLAS would pack the weights anew at every time step. Here they are packed once a call, into
panels that a register tile reads from end to end.
"""

import dataclasses
from collections.abc import Callable

from keras_gates.compiler.cpu.codegen.ir import Array, Code, Index, Value, Variable
from keras_gates.compiler.cpu.codegen.target import Target

_MOST_ROWS = 6
_ARGUMENTS = (
    *("out", "out_stride", "start", "start_stride"),
    *("a", "a_stride", "a_step"),
    *("b", "b_stride", "b_panel"),
    *("rows", "columns", "depth"),
)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Rows that start `stride` elements apart."""

    data: Array
    stride: Index

    @classmethod
    def argument(cls, code: Code, name: str) -> "Matrix":
        return cls(code.array(name), code.integer(f"{name}_stride"))

    def row(self, index: Index) -> Array:
        return self.data + self.data.code.index(index) * self.stride

    def from_row(self, index: Index) -> "Matrix":
        return Matrix(self.row(index), self.stride)

    def from_column(self, index: Index) -> "Matrix":
        return Matrix(self.data + index, self.stride)


def panel_width(target: Target, dtype: str) -> int:
    return target.panel_vectors * target.lanes(dtype)


def multiply(
    out: Matrix,
    start: Matrix,
    a: Matrix,
    b: Matrix,
    shape: tuple[Index, Index, Index],
    *,
    transpose_a: bool = False,
    b_panel: Index | None = None,
) -> None:
    """Emit out = start + a·b, where `shape` is (rows, columns, depth).

    The columns are a whole number of vectors. `b_panel` is the distance between packed panels.
    """
    code = out.data.code
    a_strides = (1, a.stride) if transpose_a else (a.stride, 1)
    b_panel = panel_width(code.target, code.dtype) if b_panel is None else b_panel
    operands = (a.data, *a_strides, b.data, b.stride, b_panel)
    code.call_kernel(
        code.integer("matmul"), (out.data, out.stride, start.data, start.stride, *operands, *shape)
    )


def emit_matmul(target: Target, dtype: str) -> Code:
    code = Code("matmul", target, dtype)
    for name in _ARGUMENTS:
        code.integer(name)
    rows, column = code.integer("rows"), Variable(code.index(0))
    columns, usual = code.integer("columns"), target.panel_vectors

    def cover(vectors: int, wanted: Callable[[Value], Value] | None = None) -> None:
        """Take tiles of this width for as long as they fit the vectors left, and are wanted."""
        most = max(1, min(_MOST_ROWS, (target.registers - vectors - 1) // vectors))

        def fits() -> Value:
            left = (columns - column.value) // code.lanes
            few_rows = rows <= (most if vectors >= 2 * usual else rows)
            return (left >= vectors) & (wanted(left) if wanted else few_rows)

        with code.repeat_while(fits):
            _emit_column_of_tiles(code, column.value, vectors, most)
            column.value += vectors * code.lanes

    for vectors in range(8, usual, -4):  # one or two rows need several panels to hide latency
        cover(vectors)
    cover(usual, lambda left: ~left.equals(usual + 1))  # a lone last vector would be slow
    for vectors in (usual + 1, *range(usual - 1, 0, -1)):
        cover(vectors)
    return code


def _emit_column_of_tiles(code: Code, column: Value, vectors: int, most: int) -> None:
    rows, row = code.integer("rows"), Variable(code.index(0))
    with code.repeat_while(lambda: row.value < rows):
        left = rows - row.value
        # The last two tiles share their rows evenly: 4 + 4 is faster than 6 + 2.
        height = (left <= most).pick(left, ((left + 1) >> 1).at_most(most))
        for count in range(1, most + 1):
            with code.when(height.equals(count)):
                _emit_tile(code, row.value, column, count, vectors)
        row.value += height


def _emit_tile(code: Code, row: Value, column: Value, height: int, vectors: int) -> None:
    """Sums stay in registers, and meet `start` last so that long accumulations round less."""
    out, start, a = (Matrix.argument(code, name).from_row(row) for name in ("out", "start", "a"))
    per_panel, panel = code.target.panel_vectors, code.integer("b_panel")
    b = code.array("b") + column // (per_panel * code.lanes) * panel
    zero = code.constant(0, code.vector)
    sums = [[Variable(zero) for _ in range(vectors)] for _ in range(height)]
    with code.loop(code.integer("depth")) as k:
        b_row = b + k * code.integer("b_stride")
        right = [
            b_row.vector(panel * (v // per_panel) + v % per_panel * code.lanes)
            for v in range(vectors)
        ]
        for r in range(height):
            left = a.row(r)[k * code.integer("a_step")].splat()
            for total, factor in zip(sums[r], right, strict=True):
                total.value += left * factor
    for r in range(height):
        for v, total in enumerate(sums[r]):
            at = column + v * code.lanes
            out.row(r)[at] = start.row(r).vector(at) + total.value
