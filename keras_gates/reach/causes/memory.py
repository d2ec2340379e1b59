"""truncation, receptive-field, no-gates and short-time-scales.

Each needs targets: short memory is a cause only if steps beyond it predict the model's errors.
"""

import functools
import math

import keras
import numpy as np
from keras import layers

import keras_gates as kg
from keras_gates.layers.whole_model import recurrent_layers
from keras_gates.reach import layer_code
from keras_gates.reach.causes.cause import Cause, replacing
from keras_gates.reach.causes.findings import Findings, slowest_to_forget
from keras_gates.reach.dynamics import Dynamics
from keras_gates.reach.layer_code import Arguments, Change
from keras_gates.reach.residuals import Clue
from keras_gates.reach.wording import count

_DEAD_GRADIENT = 0.01  # of its peak
_FEWEST_FILTERS = 16


def truncation(findings: Findings) -> list[Cause]:
    recurrent = recurrent_layers(findings.subject.model).values()
    chunk = max((getattr(layer, "bptt_steps", None) or 0 for layer in recurrent), default=0)
    if not chunk or not (clue := _unused_clue(findings, chunk)):
        return []
    evidence = f"{_missed(clue)}, and training cuts the gradient every {count(chunk)}."
    advice = "Run this, and train without the cuts."
    return [Cause("truncation", evidence, advice, None, "kg.truncate_bptt(model, None)")]


def short_memory(findings: Findings) -> list[Cause]:
    reach, residuals = findings.reach, findings.residuals
    horizon = reach.lag_at(_DEAD_GRADIENT)
    if residuals is None or horizon is None or not (clue := _unused_clue(findings, horizon)):
        return []
    window = max(int(residuals.history.max()), 3)
    # Beyond this the gradient is exactly 0. A weight that is merely small can still grow.
    field = int(reach.lags[reach.log10_norm != -np.inf].max(initial=0)) + 1
    is_out_of_sight = field <= clue.lag
    readers = findings.layers_reading(findings.subject.sources[0])
    if not readers:
        return _receptive_field(findings, clue, field, window) if is_out_of_sight else []
    # The layer that runs over most steps is the one to remember them: an encoder, not its decoder.
    steps = {name: next(iter(d.states.values())).shape[1] for name, d in readers.items()}
    if is_out_of_sight and max(steps.values()) <= clue.lag:
        return []  # the model crops its input, which no cell can make up for
    longest = {name: d for name, d in readers.items() if steps[name] == max(steps.values())}
    evidence = (
        f"{_missed(clue)}, but from {count(horizon)} back the gradient is under 1% of its peak."
    )
    return [_forgetful(findings, *slowest_to_forget(longest), evidence, window)]


def _unused_clue(findings: Findings, horizon: int) -> Clue | None:
    """A clue from `horizon` steps on, counted as reach counts, that the model makes no use of."""
    residuals, context, reach = findings.residuals, findings.context, findings.reach
    if residuals is None:
        return None
    lags = np.broadcast_to(np.arange(residuals.steps.shape[1]), residuals.steps.shape[:2])
    from_start = residuals.history[:, None] - 1 - lags
    if reach.both_ends:
        return residuals.clue_in(np.minimum(lags, from_start) >= horizon)
    if reach.lags.max() == 0 > reach.lags.min():
        return residuals.clue_in(from_start >= horizon)
    is_used = (
        context and context.uses_history and np.interp(horizon, context.kept, context.effect) > 0.1
    )
    # Far steps may move a failing model's output without being put to any use.
    return None if is_used and not findings.is_failing else residuals.clue_in(lags >= horizon)


def _missed(clue: Clue) -> str:
    return (
        f"Steps {clue.lag:,} or more back would explain a further {clue.share:.0%} of the targets' "
        "variance"
    )


def _forgetful(
    findings: Findings, name: str, dynamics: Dynamics, evidence: str, window: int
) -> Cause:
    layer, cause = findings.layer_of(name), "short-time-scales"
    edit, then = functools.partial(_remembering, window=window), ""
    cells = layer_code.innermost(layer)
    replaced = [cell for cell in cells if edit(cell).into]
    if dynamics.is_ungated and len(replaced) == len(cells):
        cause = "no-gates"
        evidence += f' Nothing in "{layer.name}" carries its state past the recurrent kernel.'
    elif dynamics.time_scales is not None:
        longest = dynamics.time_scales.max()
        evidence += f' The time scales of "{layer.name}" end at {longest:.3g} steps.'
    else:
        rate = math.exp(dynamics.lyapunov)
        evidence += f' In "{layer.name}", a small change fades by a factor of {rate:.3g} a step.'
    if replaced and cause != "no-gates":
        then = f"Or initialise its own cell so that some units keep their state {count(window)}."
    is_given_state = any(call.layer is layer and len(call.inputs) > 1 for call in findings.calls)
    if is_given_state or getattr(layer, "return_state", False):
        for cell in replaced:
            if _state_sizes(cell) not in ([layer_code.width_of(cell)] * n for n in (1, 2)):
                then = f"Its state has one part, of {layer_code.width_of(cell)} units. {then}"
    which = f"whose {'gates have time scales that' if replaced else 'time scales'} span the window"
    return replacing(cause, evidence, layer, edit, which, then)


def _state_sizes(cell: keras.Layer) -> list[int]:
    return list(keras.tree.flatten(cell.state_size))


def _remembering(cell: keras.Layer, window: int) -> Change:
    """The cell with time scales that span the window; or, if it can't have them, a gated one."""
    if arguments := _longer_time_scales(cell, window):
        return Change(arguments)
    chrono: Arguments = {"bias_initializer": f"kg.Chrono({window})"}
    if _state_sizes(cell) == [layer_code.width_of(cell)] * 2:
        return Change(chrono | {"unit_forget_bias": "False"}, into="LSTM")
    return Change(chrono, into="GRU")


def _longer_time_scales(cell: keras.Layer, window: int) -> Arguments:
    if isinstance(cell, kg.LRUCell):
        radius = round(1 - 0.5 / window, 6)
        return {
            "min_radius": repr(min(0.9, radius)),
            "max_radius": repr(radius),
            "max_phase": "0.3",
        }
    # One that started with time scales as long as the window, and lost them, needs longer ones.
    bias = getattr(cell, "bias_initializer", None)
    present = getattr(cell, "max_lag", None) or getattr(bias, "max_lag", 0)
    span = window if present < window else round(4 * present)
    if hasattr(cell, "max_lag"):
        return {"max_lag": repr(span), "bias_initializer": None}
    chrono: Arguments = {"bias_initializer": f"kg.Chrono({span})", "use_bias": None}
    if isinstance(cell, layers.LSTMCell):
        return chrono | {"unit_forget_bias": "False"}
    if isinstance(cell, kg.MinGRUCell):
        return chrono | {"bias_initializer": f"kg.Chrono({span}, signs=(-1, 0))"}
    has_forget_gate = isinstance(cell, kg.Cell) and "f" in cell.gates
    return chrono if has_forget_gate or isinstance(cell, layers.GRUCell) else {}


def _receptive_field(findings: Findings, clue: Clue, field: int, window: int) -> list[Cause]:
    """New convolutions go in front of an old one, whose output keeps its shape and activation."""
    calls = findings.calls_reading(findings.subject.sources[0])
    convolutions = [c for c in calls if isinstance(c.layer, layers.Conv1D | layers.SeparableConv1D)]
    if not convolutions:
        return []
    call = convolutions[0]
    layer, depth = call.layer, math.ceil(math.log2(window - field + 1))
    filters = max(layer.filters, call.inputs[0].shape[-1], _FEWEST_FILTERS)
    dilated = (
        f"*(keras.layers.Conv1D({filters}, 2, padding='causal', dilation_rate=2**n, "
        f"activation='elu') for n in range({depth})),"
    )
    evidence = f"{_missed(clue)}, but its convolutions see only {count(field)}."
    try:
        own = layer_code.code_of(layer, lambda _: Change())
    except layer_code.Unwritable:
        advice = f'Put this in front of "{layer.name}", to see the whole window, and train anew.'
        code = f"keras.Sequential([{dilated}])"
        return [Cause("receptive-field", evidence, advice, None, code)]
    advice = f'Replace "{layer.name}" by this, which sees the whole window, and train anew.'
    code = f"keras.Sequential([\n    {dilated}\n    {own},\n])"
    return [Cause("receptive-field", evidence, advice, layer.name, code)]
