"""Reach, together with the reasons for it."""

import dataclasses
from typing import Any

import keras

from keras_gates.hooks.watch import Watch
from keras_gates.reach import readings
from keras_gates.reach.curve import Reach
from keras_gates.reach.dynamics import Dynamics, dynamics_of
from keras_gates.reach.examples import batches, groups, take
from keras_gates.reach.gradient import measure_reach
from keras_gates.reach.view import in_widest_precision, undisturbed

_EXAMPLES = 32  # every gate's value at every step is kept for these


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """How far the gradient carries, and what each recurrent layer does. Print it for a reading."""

    reach: Reach
    layers: dict[str, Dynamics]

    def __repr__(self) -> str:
        return readings.of_diagnosis(self)


def diagnose(model: keras.Layer, x: Any, y: Any = None, **options: Any) -> Diagnosis:
    """Measure reach as `measure_reach` does, and look inside each layer on the first 32 examples."""
    reach = measure_reach(model, x, y, **options)
    inputs, _ = next(groups(x, None))
    batch = next(batches(model, take(inputs, slice(_EXAMPLES))))

    def look_inside(dtype: str) -> dict[str, Dynamics]:
        with undisturbed(model), Watch(model, lambda _: None).active() as watch:
            model(batch.tensors(dtype)[0], training=False)
        return {name: dynamics_of(sighting) for name, sighting in watch.by_name().items()}

    return Diagnosis(reach, in_widest_precision(model, look_inside))
