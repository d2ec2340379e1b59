"""The measurements that each cause's test reads."""

import dataclasses
import functools
import math
from collections.abc import Callable

import keras
import numpy as np

from keras_gates.layers.whole_model import recurrent_layers
from keras_gates.reach.context_curve import Context
from keras_gates.reach.curve import Reach
from keras_gates.reach.dynamics import Dynamics
from keras_gates.reach.examples import Group
from keras_gates.reach.layer_code import outermost
from keras_gates.reach.layout import Source, change, extremes
from keras_gates.reach.passes import Call
from keras_gates.reach.residuals import Residuals
from keras_gates.reach.subject import Subject

_MOSTLY_EXPLAINED = 0.9  # of the targets' variance
LITTLE_EXPLAINED = 0.1  # of the targets' variance


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that has been measured. `look_inside` gives the layers' dynamics on other examples."""

    subject: Subject
    context: Context | None
    reach: Reach
    residuals: Residuals | None
    examples: Group
    layers: dict[str, Dynamics]
    look_inside: Callable[[Group], dict[str, Dynamics]]

    @functools.cached_property
    def calls(self) -> list[Call]:
        return list(self.subject.caller.inspect(self.examples).calls.values())

    @property
    def explained(self) -> float:
        """NaN without targets, so that the model counts as neither failing nor learned."""
        return self.residuals.explained if self.residuals else math.nan

    @property
    def has_learned(self) -> bool:
        return self.explained >= _MOSTLY_EXPLAINED

    @property
    def is_failing(self) -> bool:
        return self.explained < LITTLE_EXPLAINED

    def layer_of(self, name: str) -> keras.Layer:
        """The layer, wrapped as the user made it, behind a name in `layers`."""
        model = self.subject.model
        known = recurrent_layers(model)
        return outermost(model, known[max(filter(name.startswith, known), key=len)])

    def calls_reading(self, source: Source) -> list[Call]:
        """Those whose first argument follows the source: not another branch's, or a decoder's."""
        values, passes = source.values(self.examples), []
        for extreme in extremes(values):
            level = source.as_input(np.full_like(values, extreme))
            passes.append(self.subject.caller.inspect(self.examples.with_inputs(level)).calls)
        pairs = zip(self.calls, *(calls.values() for calls in passes), strict=False)
        return [call for call, low, high in pairs if np.any(change(low.inputs[0], high.inputs[0]))]

    def layers_reading(self, source: Source) -> dict[str, Dynamics]:
        """The part of `layers` that reads the source, in the order in which they run."""
        readers = [call.layer for call in self.calls_reading(source)]
        return {name: d for name, d in self.layers.items() if self.layer_of(name) in readers}


def slowest_to_forget(layers: dict[str, Dynamics]) -> tuple[str, Dynamics]:
    return max(layers.items(), key=lambda pair: np.nan_to_num(pair[1].lyapunov, nan=-np.inf))
