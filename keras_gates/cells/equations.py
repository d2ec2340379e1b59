"""What a cell declares so that the engines can run it. `Cell` documents the members."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from keras import tree

from keras_gates.cells.recurrence import Recurrence, joined
from keras_gates.cells.single_steps import check_readout
from keras_gates.framework.private import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])


def stepwise(readout: Method) -> Method:
    """Marks a `readout` that reads each step alone, given stock activations."""
    readout.is_stepwise = True  # type: ignore[attr-defined]
    return readout


class Equations:
    gates: tuple[str, ...]
    states: tuple[str, ...] = ("h",)
    state_shapes: Mapping[str, tuple[int, ...]] = {}
    outputs: tuple[str, ...] | None = None
    readout: Callable[..., Tensor] | None = None

    def update(self, x: Any, r: Any, state: Any, w: Any) -> Any:
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, x, r, state, w) and return its new "
            "states, or step(self, x, state, w) and return its output and its new states."
        )

    def unit_values(self) -> dict[str, Tensor]:
        return {}

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """One step, for callers that drive the cell themselves."""
        old = tree.flatten(states)
        recurrence = Recurrence.of(self, type(self), inputs, old[0], training)
        outputs, new = recurrence.step(recurrence.prepare(inputs), old)
        output = self._read_out_step(joined(outputs), inputs)
        return output, new if tree.is_nested(states) else new[0]

    def _writes_whole_step(self) -> bool:
        """Of `update` and `step`, the later override counts. A `step` of another kind doesn't."""
        for owner in (self, *type(self).__mro__):
            members = vars(owner)
            if "update" in members:
                return False
            if callable(members.get("step")) and _takes_three(self.step):  # type: ignore[attr-defined]
                return True
        return False

    def _read_out_step(self, output: Tensor, inputs: Tensor) -> Tensor:
        if self.readout is None:
            return output
        found = self.readout(output[:, None], inputs[:, None])[:, 0]
        check_readout(self, output, inputs)  # by now any layers inside the readout are built
        return found


def _takes_three(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values() if callable(method) else []
    return sum(parameter.default is parameter.empty for parameter in parameters) == 3
