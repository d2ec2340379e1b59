"""All that the kernels are compiled from: a cell's traced update and the layout of its parts.

A step's pre-activations lie side by side in *slots*, each one value per unit. Gate g's input part
is slot g. Its recurrent part is added into the same slot if `update` only ever sums the two, and
gets a slot of its own otherwise, as the GRU's candidate does.
"""

import collections
import dataclasses
import functools

import keras
import numpy as np

from keras_gates.cells.equations import Recurrence
from keras_gates.engines.fused import symbolic
from keras_gates.engines.fused.expression import Expr, gradients, in_order, leaf, substitute


@dataclasses.dataclass(frozen=True)
class Product:
    """One matrix product: `count` gates from `gate` on, into as many slots from `slot` on."""

    gate: int
    count: int
    slot: int
    operand: int  # which dropout mask it reads through; 0 without dropout


@dataclasses.dataclass(frozen=True)
class Program:
    """`new_states` are expressions in the leaves "slot", "state", "unit" and "constant".

    Programs that differ only in `constant_values` are equal: those are the kernels' arguments.
    """

    dtype: str
    gates: int
    recurrent_slots: tuple[int, ...]  # by gate; empty without a recurrent product
    unit_values: int
    new_states: tuple[Expr, ...]
    outputs: tuple[int, ...]
    constants: int
    constant_values: np.ndarray = dataclasses.field(compare=False)
    input_masks: int = 0
    recurrent_masks: int = 0

    @property
    def states(self) -> int:
        return len(self.new_states)

    @functools.cached_property
    def slots(self) -> int:
        return len({*range(self.gates), *self.recurrent_slots})

    @functools.cached_property
    def recorded_states(self) -> int:
        """The history holds the old states, unless they follow from the slots, as Elman's do."""
        return (
            self.states if set(leaves("state", self.states)) & {*in_order(self.new_states)} else 0
        )

    @functools.cached_property
    def input_products(self) -> tuple[Product, ...]:
        return self._products(tuple(range(self.gates)), self.input_masks)

    @functools.cached_property
    def recurrent_products(self) -> tuple[Product, ...]:
        return self._products(self.recurrent_slots, self.recurrent_masks)

    def _products(self, slots: tuple[int, ...], masks: int) -> tuple[Product, ...]:
        """As few products as can be: neighbouring gates go together if their slots do."""
        products: list[Product] = []
        for gate, slot in enumerate(slots):
            if gate and masks <= 1 and slot == slots[gate - 1] + 1 and slot != self.gates:
                products[-1] = dataclasses.replace(products[-1], count=products[-1].count + 1)
            else:
                products.append(Product(gate, 1, slot, gate if masks > 1 else 0))
        return tuple(products)

    def pullback(self) -> tuple[Expr, ...]:
        """Gradients of the slots, unit values and old states, given the leaves ("seed", n)."""
        inputs = (
            leaves("slot", self.slots)
            + leaves("unit", self.unit_values)
            + leaves("state", self.states)
        )
        return gradients(self.new_states, leaves("seed", self.states), inputs)


def leaves(kind: str, count: int) -> list[Expr]:
    return [leaf(kind, index) for index in range(count)]


def trace_program(recurrence: Recurrence) -> Program:
    """Raises `Unfusable` if the cell has none."""
    dtype = keras.backend.standardize_dtype(recurrence.weights["kernel"].dtype)
    gates, states = len(recurrence.gates), len(recurrence.states)
    x = leaves("slot", gates)
    r = leaves("recurrent", gates if "recurrent_kernel" in recurrence.weights else 0)
    arguments = [x, r, leaves("state", states), leaves("unit", len(recurrence.unit_names))]
    trace = symbolic.trace
    if keras.backend.backend() == "tensorflow":
        from keras_gates.engines.fused.tracing import trace
    new_states, constants = trace(recurrence.update, arguments, recurrence.cell, dtype)

    users = collections.defaultdict(list)
    for node in in_order(new_states):
        for arg in node.args:
            users[arg].append(node)
    replacements, slots, spare = {}, [], gates
    for gate, part in enumerate(r):
        sums = ([x[gate] + part], [part + x[gate]])
        if users[part] == users[x[gate]] in sums and not {part, x[gate]} & set(new_states):
            replacements[users[part][0]] = x[gate]
            slots.append(gate)
        else:
            replacements[part] = leaf("slot", spare)
            slots.append(spare)
            spare += 1
    return Program(
        dtype=dtype,
        gates=gates,
        recurrent_slots=tuple(slots),
        unit_values=len(recurrence.unit_names),
        new_states=substitute(new_states, replacements),
        outputs=recurrence.output_indices,
        constants=len(constants),
        constant_values=np.array(constants, dtype),
        input_masks=len(recurrence.input_masks),
        recurrent_masks=len(recurrence.recurrent_masks),
    )
