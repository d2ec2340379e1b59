"""A cell's equations, with the tensors that one call applies them to."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras import ops, tree

from keras_gates.cells.changes import WEIGHTS, has_stock_activations
from keras_gates.errors import InputError
from keras_gates.framework import backends
from keras_gates.framework.patching import author
from keras_gates.framework.private import Tensor

# Is handed each recurrent product's (gates, operand, result), and returns the result to use.
Listener = Callable[[range, Tensor, Tensor], Tensor]
Stepped = tuple[list[Tensor], list[Tensor]]  # the parts of the output, and the new states

_OWN_WEIGHTS = (*WEIGHTS, "recurrent_bias")

PRODUCT_LISTENER: contextvars.ContextVar[Listener | None] = contextvars.ContextVar(
    "product_listener", default=None
)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = PRODUCT_LISTENER.set(listener)
    try:
        yield
    finally:
        PRODUCT_LISTENER.reset(token)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """Attributes:
    equations: the class that declares the step: the cell's own, or ours for a stock cell.
    input_masks: dropout masks: none, one, or one for each gate.
    recurrent_masks: the same for the state that enters the recurrent product.
    """

    cell: Any
    equations: type
    kernel: Tensor
    recurrent_kernel: Tensor | None
    bias: Tensor | None
    recurrent_bias: Tensor | None
    unit_values: dict[str, Tensor]
    input_masks: list[Tensor]
    recurrent_masks: list[Tensor]
    listener: Listener | None = None

    @classmethod
    def of(
        cls, cell: Any, equations: type, x: Tensor = None, h: Tensor = None, training: bool = False
    ) -> "Recurrence":
        """Read `cell` for a call whose steps are shaped like `x` and `h`."""
        kernel, recurrent_kernel, bias = (
            None
            if weight is None
            else backends.read(weight)  # in the dtype that the cell computes in
            for weight in (getattr(cell, name) for name in WEIGHTS)
        )
        bias, recurrent_bias = bias if cell.use_bias else None, None
        if bias is not None and len(bias.shape) == 2:
            bias, recurrent_bias = ops.unstack(bias)
        declared = _member(cell, equations, "unit_values")()
        values = {name: backends.read(v, cell.compute_dtype) for name, v in declared.items()}
        # As in Keras, a rate of 1 drops nothing.
        drops_input = training and 0 < cell.dropout < 1
        drops_state = training and 0 < cell.recurrent_dropout < 1 and recurrent_kernel is not None
        return cls(
            *(cell, equations, kernel, recurrent_kernel, bias, recurrent_bias, values),
            input_masks=tree.flatten(cell.get_dropout_mask(x)) if drops_input else [],
            recurrent_masks=tree.flatten(cell.get_recurrent_dropout_mask(h)) if drops_state else [],
        )

    @property
    def weights(self) -> list[Tensor]:
        own = (getattr(self, name) for name in _OWN_WEIGHTS)
        return [weight for weight in (*own, *self.unit_values.values()) if weight is not None]

    @property
    def masks(self) -> list[Tensor]:
        return self.input_masks + self.recurrent_masks

    def mapped(
        self, weight: Callable[[Tensor], Any], mask: Callable[[Tensor], Any]
    ) -> "Recurrence":
        """With each of `weights` and `masks` replaced, in their order."""
        own = {name: getattr(self, name) for name in _OWN_WEIGHTS}
        return dataclasses.replace(
            self,
            **{name: weight(tensor) for name, tensor in own.items() if tensor is not None},
            unit_values={name: weight(value) for name, value in self.unit_values.items()},
            input_masks=list(map(mask, self.input_masks)),
            recurrent_masks=list(map(mask, self.recurrent_masks)),
        )

    def member(self, name: str) -> Any:
        """One of the members of `Equations`, as this cell has it."""
        return _member(self.cell, self.equations, name)

    def built_in(self, name: str) -> Callable[..., Any] | None:
        """The function behind the cell's method `name`, if it is one of this package's."""
        method = self.member(name)
        is_own = isinstance(method, types.MethodType) and method.__self__ is self.cell
        return method.__func__ if is_own and author(method.__func__) == "keras_gates" else None

    @property
    def is_built_in(self) -> bool:
        """Whether the step is an `update` that runs none of the user's code."""
        return self.is_short and bool(self.built_in("update")) and has_stock_activations(self.cell)

    @functools.cached_property
    def is_short(self) -> bool:
        """Whether the cell writes an `update`, rather than its whole `step`."""
        return not self.member("_writes_whole_step")()

    @functools.cached_property
    def gates(self) -> tuple[str, ...]:
        return tuple(self.member("gates"))

    @functools.cached_property
    def states(self) -> tuple[str, ...]:
        return tuple(self.member("states"))

    @functools.cached_property
    def state_shapes(self) -> list[tuple[int, ...]]:
        declared = self.member("state_shapes")
        return [tuple(declared.get(name, (self.cell.units,))) for name in self.states]

    def project(self, x: Tensor) -> Tensor:
        """x · kernel + bias under dropout, for one step or for a whole sequence."""
        masks = [m if len(x.shape) == 2 else ops.expand_dims(m, 1) for m in self.input_masks]
        kernels = _split(self.kernel, len(masks))
        parts = joined(list(map(ops.matmul, [x * mask for mask in masks] or [x], kernels)))
        return parts if self.bias is None else parts + self.bias

    def recur(self, h: Tensor, *gates: str) -> Tensor:
        """h · recurrent_kernel under dropout, for the named gates or all, in view of the hooks."""
        if self.recurrent_kernel is None or not set(gates) <= set(self.gates):
            raise InputError(
                f"{type(self.cell).__name__} calls `w.recur`, which needs `recurrent = True` and "
                f"names among gates={self.gates}. Received: {gates}."
            )
        masks, units, listener = self.recurrent_masks, self.cell.units, self.listener
        spans = [(n, n + 1) for n in map(self.gates.index, gates or self.gates)]
        if len(masks) <= 1 and all(a[1] == b[0] for a, b in itertools.pairwise(spans)):
            spans = [(spans[0][0], spans[-1][1])]
        parts = []
        for first, stop in spans:
            columns = (
                None if stop - first == len(self.gates) else slice(first * units, stop * units)
            )
            operand = h * masks[first % len(masks)] if masks else h
            part = ops.matmul(operand, _columns(self.recurrent_kernel, columns))
            part = listener(range(first, stop), operand, part) if listener else part
            bias = self.recurrent_bias
            parts.append(part if bias is None else part + _columns(bias, columns))
        return joined(parts)

    def prepare(self, x: Tensor) -> Tensor:
        """What `step` takes, for one step or for all: an `update`'s input product is done here."""
        return self.project(x) if self.is_short else x

    def step(self, prepared: Tensor, states: Sequence[Tensor]) -> Stepped:
        """On states as Keras carries them, each (batch, size). An output may be one of them."""
        shapes = self.state_shapes
        outputs, new = self.shaped_step(prepared, list(map(_reshaped, states, shapes)))
        flat = {id(part): _reshaped(part, (math.prod(part.shape[1:]),)) for part in outputs + new}
        return [flat[id(part)] for part in outputs], [flat[id(part)] for part in new]

    def shaped_step(self, prepared: Tensor, states: list[Tensor]) -> Stepped:
        if listener := PRODUCT_LISTENER.get():
            with listening(None):  # so that the hooks don't count a cell that this step calls
                return dataclasses.replace(self, listener=listener).shaped_step(prepared, states)
        state = _record("State", self.states)(*states)
        if self.is_short:
            new = self._checked("update", self._update(prepared, state), states)
            shown = self.member("outputs") or self.states[:1]
            return [new[self.states.index(name)] for name in shown], new
        w = types.SimpleNamespace(
            **self.unit_values | {"project": self.project, "recur": self.recur}
        )
        result = self.member("step")(prepared, state, w)
        if not isinstance(result, tuple | list) or len(result) != 2 or tree.is_nested(result[0]):
            raise InputError(f"{type(self.cell).__name__}.step must return (output, new states).")
        output, returned = result[0], tree.flatten(result[1])
        new = self._checked("step", returned, states)
        self._check_output(output)
        # An output that is a state stays that very tensor, also where the state has been cast.
        same = (state for state, part in zip(new, returned, strict=True) if part is output)
        return [next(same, output)], new

    def _update(self, projected: Tensor, state: Any) -> Any:
        count, recurrent = len(self.gates), None
        if self.recurrent_kernel is not None:
            recurrent = _record("RecurrentParts", self.gates)(*_split(self.recur(state[0]), count))
        x = _record("InputParts", self.gates)(*_split(projected, count))
        w = _record("UnitWeights", tuple(self.unit_values))(*self.unit_values.values())
        return self.member("update")(x, recurrent, state, w)

    def _checked(self, method: str, returned: Any, old: list[Tensor]) -> list[Tensor]:
        new = [state for state in tree.flatten(returned) if state is not None]
        shapes = [tuple(getattr(state, "shape", ())[1:]) for state in new]
        if len(new) != len(old) or any(map(_differ, shapes, self.state_shapes)):
            raise InputError(
                f"{type(self.cell).__name__}.{method} must return one tensor for each of "
                f"states={self.states}, in that order, with the shapes {self.state_shapes} after "
                f"the batch axis. It returned {shapes}. `state_shapes` declares other shapes."
            )
        return [backends.cast(state, backends.dtype_of(old[0])) for state in new]

    def _check_output(self, output: Tensor) -> None:
        width, has_readout = math.prod(output.shape[1:]), self.member("readout") is not None
        if width != self.cell.output_size and not has_readout:
            raise InputError(
                f"{type(self.cell).__name__}.step returns an output of width {width}. "
                "Set `self.output_size` to that in the cell's constructor."
            )


def _member(cell: Any, equations: type, name: str) -> Any:
    """Our cells declare their own members, also on the instance. A stock cell borrows them."""
    if isinstance(cell, equations):
        return getattr(cell, name)
    value = getattr(equations, name)
    return types.MethodType(value, cell) if callable(value) else value


def _differ(found: tuple[int | None, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(found, wanted, strict=False)
    return len(found) != len(wanted) or any(a not in (None, b) for a, b in pairs)


def _reshaped(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    return rows if len(shape) == len(rows.shape) - 1 else ops.reshape(rows, (-1, *shape))


def _columns(weight: Tensor, columns: slice | None) -> Tensor:
    return weight if columns is None else weight[..., columns]


def _split(whole: Tensor, count: int) -> list[Tensor]:
    return ops.split(whole, count, axis=-1) if count > 1 else [whole]


def joined(parts: list[Tensor]) -> Tensor:
    return ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


@functools.lru_cache(1024)
def _record(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)
