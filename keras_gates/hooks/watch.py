"""Following every recurrent layer of a model through one pass."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_gates.cells.standard import state_names
from keras_gates.engines import dispatch
from keras_gates.engines.probes import OBSERVER
from keras_gates.engines.scan import Scan
from keras_gates.framework import backends, private
from keras_gates.framework.patching import never, overridden
from keras_gates.framework.private import Tensor
from keras_gates.layers.whole_model import recurrent_layers


@dataclasses.dataclass
class CellCall:
    """One cell's pass over a batch.

    Attributes:
        scan: as the engine got it, with the probe as it was followed.
        norms: its probe's gradient, once that has been taken.
        is_hidden: a gradient may have reached it unseen, so a lack of `norms` doesn't mean zeros.
    """

    name: str
    cell: Any
    scan: Scan
    probe: Tensor
    norms: Tensor | None = None
    is_hidden: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        return state_names(self.cell, len(keras.tree.flatten(self.scan.states)))

    def norms_or_zeros(self) -> Tensor:
        return ops.zeros_like(self.probe) if self.norms is None else self.norms


class Watch:
    """Hands a probe to each recurrent layer that runs inside `with watch.active()`.

    Args:
        follow: makes a call's probe one whose gradient will be taken. By default, layers are
            only listed.
    """

    def __init__(
        self, model: keras.Layer, follow: Callable[[CellCall], Tensor] = lambda _: None
    ) -> None:
        self.model, self.follow = model, follow
        self.cell_calls: list[CellCall] = []

    @contextlib.contextmanager
    def active(self) -> Iterator["Watch"]:
        """Stock layers go through our engines for this long only."""
        self._graph = backends.current_graph()
        self._names = {layer: name for name, layer in recurrent_layers(self.model).items()}
        with contextlib.ExitStack() as changes:
            for layer in filter(dispatch.attach, self._names):
                changes.callback(dispatch.detach, layer)
            for wrapper, switch in private.joint_kernel_switches(self.model):
                changes.enter_context(overridden(wrapper, switch, never))
            changes.callback(OBSERVER.reset, OBSERVER.set(self._observe))
            yield self

    def can_see(self) -> bool:
        """Tensors of a nested graph (a `tf.function`, loop or branch) can't leave it."""
        return backends.current_graph() is self._graph

    def _observe(self, layer: Any, cell: Any, scan: Scan) -> Tensor | None:
        if layer not in self._names or not self.can_see():
            return None
        name = self._names[layer] + ("" if cell is layer.cell else f"/{cell.name}")
        shape = (*ops.shape(scan.x)[:2], len(keras.tree.flatten(scan.states)) + 1)
        dtype = "float64" if getattr(cell, "compute_dtype", None) == "float64" else "float32"
        call = CellCall(name, cell, scan, ops.zeros(shape, dtype))
        self.cell_calls.append(call)
        call.scan = dataclasses.replace(scan, probe=self.follow(call))
        return call.scan.probe

    def by_name(self) -> dict[str, CellCall]:
        return by_name(self.cell_calls)


def by_name(cell_calls: list[CellCall]) -> dict[str, CellCall]:
    """A layer's first call goes by its name, and later ones by "name.2" and so on.

    Calls that no gradient reached are left out, unless that is true of all the layer's calls.
    """
    found: dict[str, CellCall] = {}
    for name in dict.fromkeys(call.name for call in cell_calls):
        calls = [call for call in cell_calls if call.name == name]
        shown = [call for call in calls if call.norms is not None]
        if not (shown or any(call.is_hidden for call in calls)):
            shown = calls[:1]
        found |= {f"{name}.{n}" if n > 1 else name: call for n, call in enumerate(shown, 1)}
    return found
