"""Between a step's weights and the kernels' layout."""

import itertools
from collections.abc import Mapping

from keras_gates.compiler.cpu.codegen import jit
from keras_gates.compiler.cpu.kernels.matmul import panel_width
from keras_gates.compiler.cpu.kernels.moves import emit_pack
from keras_gates.compiler.cpu.layout import round_up
from keras_gates.compiler.cpu.program import LoweredBackward
from keras_gates.compiler.cpu.runtime.commands import Argument, BufferView, CommandBuffer, Commands
from keras_gates.compiler.graph import Band


def packed(
    commands: CommandBuffer, weight: BufferView, band: Band, tasks: list[Commands]
) -> BufferView:
    """Scratch for the band's panels. The work of filling it is shared out among `tasks`."""
    target, dtype = commands.target, commands.dtype
    depth, width = (band.columns, band.rows) if band.transposed else (band.rows, band.columns)
    depth = round_up(depth, target.lanes(dtype))
    panels = commands.scratch(depth, round_up(width, panel_width(target, dtype)))
    arguments: dict[str, Argument] = {
        "source": weight.band(band.start, band.columns),
        "panels": panels,
        "rows": band.rows,
        "columns": band.columns,
        "depth": depth,
        "transpose": band.transposed,
    }
    for task, (begin, count) in zip(tasks, _shares(commands, band.rows), strict=True):
        span = {"begin": begin, "end": begin + count}
        task.append(commands.call(jit.shared(emit_pack, target, dtype), arguments | span))
    return panels


class Totals:
    """Each thread's sums of the weights' gradients, one thread's rows under the other's."""

    def __init__(self, commands: CommandBuffer, backward: LoweredBackward, is_wanted: bool) -> None:
        self.commands, self.backward, self.is_wanted = commands, backward, is_wanted
        self.bands = [outer.band for outer in backward.program.stages.outers]
        shapes = {name: (1, backward.regions[name].stride) for name in ("totals", "d_weights")} | {
            f"d_band{n}": (band.rows, round_up(band.columns, backward.program.lanes))
            for n, band in enumerate(self.bands)
        }
        self.sums = {
            name: commands.scratch(rows * commands.threads * is_wanted, width)
            for name, (rows, width) in shapes.items()
        }

    def arguments(self, thread: int) -> dict[str, BufferView | None]:
        return {name: self._of(name, thread) if self.is_wanted else None for name in self.sums}

    def cleared(self, thread: int) -> Commands:
        return [self.commands.clear(view) for view in self.arguments(thread).values() if view]

    def summed(self, results: Mapping[int, BufferView]) -> list[Commands]:
        """Tasks that add the threads' sums up in `results`, which are by weight."""
        commands, tasks = self.commands, [Commands() for _ in range(self.commands.threads)]
        for weight, result in results.items():
            terms = self._terms(weight, result.rows, result.columns)
            spans = sorted((start, start + term.columns) for start, term, _ in terms)
            edges = [0, *itertools.chain(*spans), result.columns]
            is_tiled = edges[::2] == edges[1::2]  # each element has just one term
            for task, share in zip(tasks, _shares(commands, result.rows), strict=True):
                out = result.part(*share)
                task += [] if is_tiled else [commands.clear(out)]
                task += [
                    commands.copy(
                        out.band(start, term.columns),
                        term.part(*share),
                        add=not is_tiled,
                        terms=commands.threads,
                        apart=apart,
                    )
                    for start, term, apart in terms
                ]
        return tasks

    def _terms(self, weight: int, rows: int, columns: int) -> list[tuple[int, BufferView, int]]:
        """(first column, the first thread's sum, the distance to the next thread's)."""
        terms = []
        for n, band in enumerate(self.bands):
            if band.weight == weight:
                own = self._of(f"d_band{n}", 0)
                terms.append((band.start, own.band(0, band.columns), own.rows * own.stride))
        if place := self.backward.weight_gradients.get(weight):
            own = self._of("d_weights", 0)
            terms.append((0, own.band(place.offset, rows * columns).folded(columns), own.stride))
        return terms

    def _of(self, name: str, thread: int) -> BufferView:
        rows = self.sums[name].rows // self.commands.threads
        return self.sums[name].part(rows * thread, rows)


def _shares(commands: CommandBuffer, rows: int) -> list[tuple[int, int]]:
    """Each thread's first row and number of rows."""
    size = round_up(-(-rows // commands.threads), commands.target.lanes(commands.dtype))
    firsts = [n * size for n in range(commands.threads)]
    return [(first, max(0, min(size, rows - first))) for first in firsts]
