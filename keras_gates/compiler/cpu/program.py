"""A step's stages with a place for every value: all that the kernels are emitted from.

| region | a row for each | holds |
|---|---|---|
| shared, totals, d_weights | (one row) | shared values; sums of their gradients; the weights' |
| chunk | entry of a chunk | hoisted products, and what the weights' gradients are made from |
| step | example | temporaries |
| old, new | example | the carry, or its gradient; they swap after each step |
| record | entry | the residuals |

An *entry* is one example at one step. The other regions are the caller's own arrays.
"""

import functools
from collections.abc import Collection, Iterable, Sequence

from keras_gates.compiler.cpu.layout import Place, Region, squeezed
from keras_gates.compiler.cpu.loops import Product, Stage, lower
from keras_gates.compiler.graph import Band, Node, in_order, leaf, users
from keras_gates.compiler.stages import frontier, stages_of
from keras_gates.compiler.step import Step


class Program:
    """What the forward and backward passes agree on. `lanes` is the length of a vector."""

    def __init__(self, step: Step, lanes: int) -> None:
        self.step, self.lanes, self.stages = step, lanes, stages_of(step)
        self.carry, self.record = Region("old", lanes), Region("record", lanes)
        self.old = [self.carry.new(node.shape) for node in self.stages.carry]
        self.new = [Place.dense("new", old.offset, old.shape, is_padded=True) for old in self.old]
        self.residuals = {node: self.record.new(node.shape) for node in self.stages.residuals}

    @functools.cached_property
    def arguments(self) -> dict[Node, Place]:
        """The leaves that lie in the caller's arrays."""
        step = self.step
        places = {step.input: Place.dense("input", 0, step.input.shape)}
        for n, shape in enumerate(step.weights):
            places[leaf("weight", n, shape)] = Place.dense(f"weight{n}", 0, shape)
        for n, width in enumerate(step.dropout):
            places[leaf("dropout", n, (width,))] = Place.dense(f"dropout{n}", 0, (width,))
        for n in range(step.constants):
            places[leaf("constant", n)] = Place.dense("constants", n, ())
        return places

    @property
    def has_matrix_state(self) -> bool:
        return any(len(squeezed(state.shape)) > 1 for state in self.step.new_states)

    @property
    def has_product_in_step(self) -> bool:
        return any(n.op == "product" and "state" in n.sources for n in in_order(self.stages.carry))

    @functools.cached_property
    def cost(self) -> int:
        """Of an entry's forward pass, in multiplications. A gate's op takes as long as 24."""
        return sum(
            node.label.rows * node.label.columns if node.op == "product" else 24 * node.size
            for node in in_order(self.stages.carry)
            if node.op == "product" or (node.is_elementwise and not node.is_shared)
        )


class _Lowered:
    """The regions of one pass, and the stages that fill them."""

    def __init__(self, program: Program) -> None:
        self.program, self.given = program, dict(program.arguments)
        self.regions = {name: Region(name, program.lanes) for name in ("shared", "chunk", "step")}
        self.bands: list[Band] = []  # that its products read, each packed once a call

    def _stage(self, writes: Iterable[tuple[Node, Place]], temporaries: str) -> Stage:
        stage = lower(writes, self.given, self.regions[temporaries])
        bands = [op.band for op in stage if isinstance(op, Product)]
        self.bands = list(dict.fromkeys(self.bands + bands))
        return stage

    def _keep(self, nodes: Iterable[Node], region: str) -> Stage:
        """A stage whose results later ones can read."""
        places = self.regions[region].hold(nodes)
        stage = self._stage(places.items(), region)
        self.given |= places
        return stage

    def _keep_shared(self, roots: Sequence[Node], recorded: Collection[Node] = ()) -> Stage:
        shared = frontier(roots, lambda node: node.is_shared, recorded)
        return self._keep([node for node in shared if node.op != "literal"], "shared")


class LoweredForward(_Lowered):
    """The forward pass's stages: `once` a call, `hoisted` for each chunk, and the `step`."""

    def __init__(self, program: Program, keeps_residuals: bool) -> None:
        super().__init__(program)
        stages = program.stages
        self.once = self._keep_shared(stages.carry)
        self.hoisted = self._keep(stages.hoisted, "chunk")
        self.given |= dict(zip(program.step.states, program.old, strict=False))
        writes = list(zip(stages.carry, program.new, strict=True))
        # A product adds onto a hoisted one where that lies, if nothing else reads it.
        readers = users(stages.carry)
        for node in (n for n in readers if n.op == "product" and n not in stages.hoisted):
            if (addend := node.args[1]) in stages.hoisted and readers[addend] == [node]:
                writes.insert(0, (node, self.given[addend]))
        recorded = list(program.residuals.items()) if keeps_residuals else []
        self.step = self._stage(writes + recorded, "step")


class LoweredBackward(_Lowered):
    """The backward pass's stages, in the order in which they run.

    Attributes:
        restore: works out the old states that weren't recorded, from the previous step's record.
        step: pulls the carry's gradient back, and leaves in the chunk what the next two read.
        d_input: writes the input's gradient.
        operands: gathers the vectors of the outer products that read only the input.
        d_weights: from the totals to the gradients of the weights that aren't in products.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        stages, lanes = program.stages, program.lanes
        self.regions |= {name: Region(name, lanes) for name in ("totals", "d_weights")}
        vectors = [outer.vector for outer in stages.outers]
        gradients = [*(outer.gradient for outer in stages.outers), *stages.d_shared]
        self.given |= program.residuals | dict(zip(stages.seeds, program.old, strict=True))
        self.once = self._keep_shared(
            [*stages.d_carry, stages.d_input, *vectors, *gradients, *stages.restored.values()],
            program.residuals,
        )

        self.totals = [self.regions["totals"].new(node.shape) for node in stages.d_shared]
        self.given |= {leaf("total", n, place.shape): place for n, place in enumerate(self.totals)}
        self.weight_gradients = {
            n: self.regions["d_weights"].new(node.shape) for n, node in stages.d_weights.items()
        }
        writes = [(stages.d_weights[n], place) for n, place in self.weight_gradients.items()]
        self.d_weights = self._stage(writes, "shared")

        self.restored = self.regions["chunk"].hold(stages.restored)
        writes = [(stages.restored[old], place) for old, place in self.restored.items()]
        self.restore = self._stage(writes, "step")
        self.given |= self.restored

        in_step = {*in_order([*stages.d_carry, *gradients], self.given.__contains__), *stages.seeds}
        handed_on = frontier([stages.d_input], lambda n: n in in_step and "seed" in n.sources)
        of_states = [v for v in vectors if "state" in v.sources and v not in self.restored]
        kept = self.regions["chunk"].hold([*gradients, *handed_on, *of_states])
        self.step = self._stage(
            [*kept.items(), *zip(stages.d_carry, program.new, strict=True)], "step"
        )
        self.given |= kept

        d_input = Place.dense("d_input", 0, stages.d_input.shape)
        self.d_input = self._stage([(stages.d_input, d_input)], "chunk")
        self.operands = self._keep([v for v in vectors if "state" not in v.sources], "chunk")
