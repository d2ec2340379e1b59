"""Used context, gradient reach and each layer's dynamics, with the causes that they show."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np

from keras_gates.hooks.watch import Watch
from keras_gates.reach import examples as data
from keras_gates.reach.causes import Cause, Findings, causes_of
from keras_gates.reach.causes.findings import LITTLE_EXPLAINED
from keras_gates.reach.context import affordable, context_of, welcome_targets
from keras_gates.reach.context_curve import Context
from keras_gates.reach.curve import Reach, describe_gradient
from keras_gates.reach.dynamics import REPLAYED_STEPS, Dynamics, dynamics_of
from keras_gates.reach.examples import Group
from keras_gates.reach.gradient import reach_of
from keras_gates.reach.passes import as_tensors, batches, giving, in_widest_precision, undisturbed
from keras_gates.reach.residuals import Residuals
from keras_gates.reach.subject import Subject
from keras_gates.reach.swaps import Swapper
from keras_gates.reach.wording import paragraphs

_MOST_EXAMPLES = 32  # that the layers are looked into on; fewer if they are long
REACH_EXAMPLES = 128


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """How far a model's dependencies reach, and why. Print it for a reading.

    Attributes:
        context: how much history its predictions use; None for one example, or if not asked for.
        reach: how far the gradient of its output carries.
        layers: what each recurrent layer does.
        causes: what was shown to limit it, most important first. A healthy model has none.
        explained: the share of the targets' variance that it explains: R², or for classes Brier's
            skill score. None without targets, or under a loss such as the hinge.
    """

    context: Context | None
    reach: Reach
    layers: dict[str, Dynamics]
    causes: list[Cause]
    explained: float | None = None

    def __repr__(self) -> str:
        return _describe(self)


def diagnose(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    position: Any = None,
    source: int | str | None = None,
    output: int | str | None = None,
    aligned: bool | None = None,
    time_axis: int | None = None,
    examples: int | None = None,
    seed: int = 0,
    with_context: bool = True,
) -> Diagnosis:
    """Measure used context and gradient reach, look inside each layer, and test for causes.

        print(kg.diagnose(model, x, y))

    Without `y` it can't be known what the task needs, so short memory is never named as a cause.
    The arguments are those of `measure_context`; `position` is that of `measure_reach`.
    `with_context=False` saves most of the time, for a model that is known not to have learned.
    """
    sample = data.drawn(x, welcome_targets(model, y), sample_weight, examples, seed)
    whole = Subject.of(model, sample, source, output, aligned, time_axis)
    unlabelled = whole.sample.spread(REACH_EXAMPLES).without_targets()
    reach = reach_of(whole.on(unlabelled), position, aligned, seed)

    subject, context, residuals = affordable(whole), None, None
    if sample.size > 1:
        swapper = Swapper(subject, seed)
        residuals = Residuals.of(swapper)
        context = context_of(swapper) if with_context else None

    group = max(subject.sample, key=len)
    count = int(np.clip(REPLAYED_STEPS // group.steps, 1, _MOST_EXAMPLES))
    few = group[next(batches(model, group[:count], subject.outputs_of(group)))[0]]
    look_inside = functools.partial(_look_inside, model)
    layers = look_inside(few)
    findings = Findings(subject, context, reach, residuals, few, layers, look_inside)
    explained = None if math.isnan(findings.explained) else findings.explained
    return Diagnosis(context, reach, layers, causes_of(findings), explained)


def _look_inside(model: keras.Layer, examples: Group) -> dict[str, Dynamics]:
    def dynamics(dtype: str) -> dict[str, Dynamics]:
        x, tokens = as_tensors((examples.x, examples.tokens), dtype)
        with undisturbed(model), giving(model, tokens), Watch(model).active() as watch:
            model(x, training=False)
        return {name: dynamics_of(call) for name, call in watch.by_name().items()}

    return in_widest_precision(model, dynamics)


def _describe(diagnosis: Diagnosis) -> str:
    context = diagnosis.context
    layers = [_describe_layer(name, layer) for name, layer in diagnosis.layers.items()]
    ending = list(map(repr, diagnosis.causes)) or [paragraphs(_verdict(diagnosis))]
    return "\n".join(
        [
            *([] if context is None else [repr(context)]),
            paragraphs(describe_gradient(diagnosis.reach), *layers),
            *ending,
        ]
    )


def _describe_layer(name: str, layer: Dynamics) -> str:
    facts = []
    if layer.time_scales is not None:
        median, longest = np.median(layer.time_scales), layer.time_scales.max()
        facts.append(
            f"{layer.memory} has time scales of {median:.3g} steps (median) to {longest:.3g}"
        )
    if layer.saturated:
        facts.append(f"{np.mean(list(layer.saturated.values())):.0%} of gates are saturated")
    if layer.slope is not None:
        facts.append(f"mean activation slope {layer.slope:.2f}")
    if layer.spectral_radius:
        facts.append(f"spectral radius {max(layer.spectral_radius.values()):.2f}")
    if not math.isnan(layer.lyapunov):
        facts.append(f"Lyapunov exponent {layer.lyapunov:+.3f} a step")
    return f"{name}: {'; '.join(facts)}." if facts else ""


def _verdict(diagnosis: Diagnosis) -> str:
    """Where no cause was shown, which says nothing of whether the model is any good."""
    context, explained = diagnosis.context, diagnosis.explained
    if explained is None and (context is None or context.gain is None):
        return (
            "No cause of failure was shown. Without targets, it is unknown whether the model has "
            "learned, and whether its memory is long enough."
        )
    if explained is None:
        return "No cause of failure was shown. Judge by its loss whether the model has learned."
    if explained >= LITTLE_EXPLAINED:
        return (
            f"The model explains {explained:.0%} of the targets' variance. Nothing was shown to "
            "limit it."
        )
    share = f"only {explained:.0%}" if explained >= 0.01 else "none"
    return (
        f"The model has learned little or nothing that holds on these examples: it explains "
        f"{share} of the targets' variance. No cause was shown. These were not tested: too little "
        "training, the learning rate, overfitting, too few units, and unpredictable targets."
    )
