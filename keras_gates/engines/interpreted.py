"""A step's graph in `keras.ops`: a pure function of its operands, which runs no cell's Python."""

from collections.abc import Mapping, Sequence

from keras import ops

from keras_gates.cells.recurrence import PRODUCT_LISTENER, joined
from keras_gates.compiler.cpu.signature import Operands
from keras_gates.compiler.graph import Band, Node
from keras_gates.compiler.reference import Interpreter
from keras_gates.compiler.stages import frontier
from keras_gates.compiler.step import Step
from keras_gates.engines import portable
from keras_gates.engines.scan import Scan, ScanOutputs
from keras_gates.framework.private import Tensor


class Interpreted:
    """With `cast`, the operands are cast to the step's dtype."""

    def __init__(self, step: Step, operands: Operands[Tensor], cast: bool = False) -> None:
        groups = operands.weights, operands.dropout, [operands.constants]
        self.weights, self.dropout, (self.constants,) = (
            [ops.cast(tensor, step.dtype) if cast else tensor for tensor in group]
            for group in groups
        )
        self.step, self.roots = step, [*step.new_states, *step.outputs]
        self._hoisted = frontier(self.roots, _reads_only_input) or [step.input]

    def at_every_step(
        self, nodes: Sequence[Node], x: Tensor, known: Mapping[Node, Tensor] | None = None
    ) -> list[Tensor]:
        """The nodes as (batch, time, ...), from the input and any other nodes in that form."""
        batch, length = ops.shape(x)[:2]
        dropout = [ops.repeat(mask, length, axis=0) for mask in self.dropout]
        given = {self.step.input: x, **(known or {})}
        rows = {node: ops.reshape(value, (-1, *node.shape)) for node, value in given.items()}
        found = Interpreter(self.step, self.weights, dropout, self.constants, ops)(nodes, rows)
        return [
            ops.reshape(v, (batch, length, *n.shape)) for n, v in zip(nodes, found, strict=True)
        ]

    def hoisted(self, x: Tensor) -> Tensor:
        """All that reads only the input, for all steps at once, side by side."""
        found, steps = self.at_every_step(self._hoisted, x), ops.shape(x)[:2]
        pairs = zip(self._hoisted, found, strict=True)
        return joined([ops.reshape(value, (*steps, node.size)) for node, value in pairs])

    def loop(self, hoisted: Tensor, scan: Scan, gates: int = 1) -> ScanOutputs:
        """The rest, step by step. The recurrent kernel has a block for each of `gates`."""
        step, parts = self.step, len(scan.states)

        def on_product(band: Band, vector: Tensor, value: Tensor) -> Tensor:
            listener = PRODUCT_LISTENER.get()
            if listener is None or band.weight != step.recurrent_kernel:
                return value
            units = step.weights[band.weight][1] // gates
            return listener(range(band.start // units, band.stop // units), vector, value)

        evaluate = Interpreter(step, self.weights, self.dropout, self.constants, ops, on_product)

        def body(row: Tensor, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            flat, start = dict(zip(step.states, states, strict=True)), 0
            for node in self._hoisted:
                flat[node], start = row[:, start : start + node.size], start + node.size
            found = evaluate(
                self.roots, {n: ops.reshape(v, (-1, *n.shape)) for n, v in flat.items()}
            )
            flat = {n: ops.reshape(v, (-1, n.size)) for n, v in zip(self.roots, found, strict=True)}
            results = [flat[node] for node in self.roots]
            return results[parts:], results[:parts]

        return portable.loop(body, hoisted, scan, joined, gates)


def _reads_only_input(node: Node) -> bool:
    return "input" in node.sources and "state" not in node.sources
