"""Measurements in plain words."""

import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from keras_gates.reach.context import Context
    from keras_gates.reach.curve import Reach
    from keras_gates.reach.diagnosis import Diagnosis
    from keras_gates.reach.dynamics import Dynamics

_NO_SIGNAL = "Look for dead ReLUs, saturated activations, weights of zero or a stop_gradient."
_EXPLODING = (
    "Clip by global norm (global_clipnorm=1.0 in the optimiser), and start the recurrent kernel "
    "at a spectral radius of at most 1 (kg.Orthogonal)."
)


def _paragraphs(*texts: str) -> str:
    return "\n".join(textwrap.fill(text, 100, subsequent_indent="  ") for text in texts if text)


def _count(steps: int) -> str:
    return f"{steps:,} step{'s' * (steps != 1)}"


def _window(reach: "Reach") -> int:
    return int(np.abs(reach.lags).max(initial=0))


def _finding(reach: "Reach") -> str:
    rate = ""
    if reach.decay_window and abs(reach.decay) * _window(reach) > 0.5:
        tenfold = 1 / abs(reach.decay)
        pace = f"10× every {tenfold:.3g} steps" if tenfold > 1 else f"10^{1 / tenfold:.1f}× a step"
        verb = "grows" if reach.decay > 0 else "shrinks"
        rate = f" It {verb} {pace} over lags {reach.decay_window[0]} to {reach.decay_window[1]}."
    if reach.regime == "no signal":
        return "No signal: the gradient is zero at every lag."
    if reach.steps is None:
        return "Exploding: the gradient is larger the further back it goes." + rate
    if reach.censored:
        return (
            f"{reach.regime.capitalize()}: the gradient carries at least {_count(reach.steps)}, "
            f"in a window of {_window(reach):,}. Longer sequences would find its end." + rate
        )
    ends = " of either end" * reach.both_ends
    return f"Vanishing: 99% of the gradient lies within {_count(reach.steps)}{ends}." + rate


def _remedy(reach: "Reach", layers: "list[Dynamics]") -> str:
    if reach.regime != "vanishing":
        return {"no signal": _NO_SIGNAL, "exploding": _EXPLODING}.get(reach.regime, "")
    chrono = f"kg.ChronoLSTM(units, max_lag={_window(reach) + 1})"
    if not layers:
        cure = f"give the state a slow path, as {chrono} does"
    elif all(layer.time_scales is None for layer in layers):
        cure = f"add gates, since nothing carries the state past the recurrent kernel: {chrono}"
    else:
        cure = f"start the forget gates nearer 1, with the kg.Chrono bias initialiser or {chrono}"
    return f"If the task needs more than that, {cure}."


def of_reach(reach: "Reach") -> str:
    return _paragraphs(_finding(reach), _remedy(reach, []))


def _of_layer(name: str, layer: "Dynamics") -> str:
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
        chaos = " (chaotic)" * (layer.lyapunov > 0.01)
        facts.append(f"Lyapunov exponent {layer.lyapunov:+.3f} a step{chaos}")
    return f"{name}: {'; '.join(facts)}."


def of_diagnosis(diagnosis: "Diagnosis") -> str:
    layers = [_of_layer(name, layer) for name, layer in diagnosis.layers.items()]
    remedy = _remedy(diagnosis.reach, list(diagnosis.layers.values()))
    return _paragraphs(_finding(diagnosis.reach), *layers, remedy)


def of_context(context: "Context") -> str:
    gain = f"{context.gain:.3g} ± {context.standard_error:.2g}"
    if context.steps is None:
        return _paragraphs(f"History makes no measurable difference: it lowers the loss by {gain}.")
    return _paragraphs(
        f"The model uses its last {_count(context.steps)} of {context.kept.max():,}: they give 99% "
        f"of the {gain} by which history lowers the loss."
    )
