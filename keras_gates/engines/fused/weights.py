"""Between a cell's weights and the kernels' layout, where each gate is whole vectors wide."""

import functools
from collections.abc import Collection, Mapping

from keras_gates.compiler.cpu.kernels.matmul import panel_width
from keras_gates.compiler.cpu.runtime.commands import (
    Argument,
    BufferView,
    Command,
    Commands,
)
from keras_gates.compiler.cpu.runtime.memory import round_up
from keras_gates.engines.fused import kernels
from keras_gates.engines.fused.named import Named
from keras_gates.engines.fused.program import Program


class Weights:
    """One script's weights, as kernel arguments. `preparation` holds the tasks that fill them."""

    def __init__(self, script: Named, program: Program, features: int, units: int) -> None:
        self.script, self.program, self.units = script, program, units
        self.lanes = script.target.lanes(script.dtype)
        self.padded = round_up(units, self.lanes)
        self.rows = {"kernel": features} | (
            {"recurrent_kernel": units} if program.recurrent_products else {}
        )
        self.preparation: list[Commands] = [[] for _ in range(script.threads)]

    def elementwise(self, given: Collection[str]) -> dict[str, Argument]:
        script, program, task = self.script, self.program, self.preparation[0]
        vectors = script.scratch(program.slots + program.unit_values, self.padded)
        task.append(script.clear(vectors))
        for name, slots in self._slots().items():
            for row, slot in enumerate(slots if name in given else ()):
                source = script.given(name, len(slots), self.units).part(row, 1)
                task.append(script.copy(vectors.part(slot, 1), source, add=True))
        return {"bias": vectors, "unit_values": vectors.part(program.slots, program.unit_values)}

    def panels(self, name: str, *, transpose: bool) -> dict[str, Argument]:
        """The right-hand side of each product with the kernel called `name`."""
        script, program, rows = self.script, self.program, self.rows.get(name, 0)
        products = program.input_products if name == "kernel" else program.recurrent_products
        width, arguments = panel_width(script.target, script.dtype), dict[str, Argument]()
        for index, product in enumerate(products):
            columns = product.count * self.padded
            depth, across = (columns, rows) if transpose else (rows, columns)
            panels = arguments[f"{name}{index}"] = script.scratch(depth, round_up(across, width))
            matrix = script.given(name, rows, program.gates * self.units)
            source = matrix.band(product.gate * self.units, product.count * self.units)
            shared: dict[str, Argument] = {
                "source": source,
                "panels": panels,
                "rows": rows,
                "columns": columns,
            }
            shared |= {"units": self.units, "padded_units": self.padded, "transpose": transpose}
            for task, (begin, count) in zip(self.preparation, self._shares(rows), strict=True):
                span = {"begin": begin, "end": begin + count}
                task.append(script.call(kernels.pack(script.target, script.dtype), shared | span))
        return arguments

    def totals(self, shard: int) -> dict[str, BufferView]:
        """What one shard's backward kernel adds to."""
        count = self.script.threads
        return {
            n: t.part(t.rows // count * shard, t.rows // count) for n, t in self._totals.items()
        }

    @functools.cached_property
    def _totals(self) -> dict[str, BufferView]:
        """Those of all shards, one under the other."""
        program, count = self.program, self.script.threads
        shapes = {f"d_{n}": (rows, program.gates * self.padded) for n, rows in self.rows.items()}
        shapes["sums"] = (program.slots + program.unit_values, self.padded)
        return {n: self.script.scratch(count * rows, width) for n, (rows, width) in shapes.items()}

    def gradients(self, given: Mapping[str, tuple[int, ...]]) -> list[Commands]:
        """Tasks that add the shards' totals up, in the shapes of the cell's weights."""
        script, totals, tasks = self.script, self.totals(0), [Commands() for _ in self.preparation]

        def summed(out: BufferView, total: BufferView, first: int, rows: int) -> Command:
            part, apart = total.part(first, rows).folded(self.padded), total.rows * total.stride
            return script.copy(out.folded(self.units), part, terms=script.threads, apart=apart)

        for name, rows in self.rows.items():
            out = script.made(f"d_{name}", (rows, self.program.gates * self.units))
            for task, share in zip(tasks, self._shares(rows), strict=True):
                task.append(summed(out.part(*share), totals[f"d_{name}"], *share))
        for name, slots in self._slots().items():
            if name in given:
                out = script.made(f"d_{name}", given[name]).folded(self.units)
                for row, slot in enumerate(slots):
                    tasks[-1].append(summed(out.part(row, 1), totals["sums"], slot, 1))
        return tasks

    def _slots(self) -> dict[str, tuple[int, ...]]:
        """For each weight with one entry a unit, where its rows lie among the slots and after."""
        program = self.program
        return {
            "bias": tuple(range(program.gates)),
            "recurrent_bias": program.recurrent_slots,
            "unit_values": tuple(range(program.slots, program.slots + program.unit_values)),
        }

    def _shares(self, rows: int) -> list[tuple[int, int]]:
        """Each thread's first row and number of rows."""
        size = round_up(-(-rows // self.script.threads), self.lanes)
        firsts = [n * size for n in range(self.script.threads)]
        return [(first, max(0, min(size, rows - first))) for first in firsts]
