"""Under which keys and file names each measurement is logged."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_gates.hooks.flow import GradientFlow
from keras_gates.hooks.missed import Missed
from keras_gates.plots.context import plot_context
from keras_gates.plots.features import plot_features
from keras_gates.plots.flow import plot_flow
from keras_gates.plots.gates import plot_gates
from keras_gates.plots.influence import plot_influence
from keras_gates.plots.reach import plot_reach
from keras_gates.reach.context_curve import WINDOW_SHARE, Context
from keras_gates.reach.curve import Reach
from keras_gates.reach.diagnosis import Diagnosis
from keras_gates.tracking.run_log import RunLog, key_part

_FLOW_POINTS = 100  # of the curves against training step
_LAST_SHARE = 0.05  # of the recorded steps, averaged into the final curve against time step
_NOT_LEARNED = (
    "Context: none. The model has not learned: it doesn't beat the baseline beyond noise."
)


def log_context(log: RunLog, context: Context) -> None:
    """The curves' step is the number of steps kept."""
    for name, steps, interval in (
        ("steps", context.steps, context.interval),
        ("window", context.steps_for(WINDOW_SHARE), context.interval_for(WINDOW_SHARE)),
    ):
        low, high = interval or (None, None)
        key = f"context/{name}"
        log.metrics({key: steps, f"{key}_low": low, f"{key}_high": high})
    log.curve("context/effect", context.kept, context.effect)
    if context.loss is not None:
        log.curve("context/loss", context.kept, context.loss)
    log.tags(
        {
            "context_censored": context.censored,
            "window_censored": context.censored_for(WINDOW_SHARE),
        }
    )


def log_reach_scalars(log: RunLog, reach: Reach | None, step: int) -> None:
    log.metrics({f"reach/{name}": getattr(reach, name, None) for name in ("steps", "decay")}, step)


def log_reach_curve(log: RunLog, reach: Reach, prefix: str = "reach") -> None:
    """Its step is the lag, so that MLflow overlays the runs' curves by itself."""
    log.curve(f"{prefix}/log10_norm", reach.lags, reach.log10_norm)


def log_diagnosis(log: RunLog, diagnosis: Diagnosis) -> None:
    reach = diagnosis.reach
    log_reach_curve(log, reach)
    causes = ", ".join(cause.name for cause in diagnosis.causes)
    log.tags({"regime": reach.regime, "censored": reach.censored, "causes": causes or "none"})
    for name, layer in diagnosis.layers.items():
        values = {"lyapunov": layer.lyapunov, "slope": layer.slope}
        values |= {f"spectral_radius/{gate}": r for gate, r in layer.spectral_radius.items()}
        values |= {f"saturated/{gate}": share for gate, share in layer.saturated.items()}
        if layer.time_scales is not None:
            values["median_time_scale"] = float(np.median(layer.time_scales))
        log.metrics({f"why/{key_part(name)}/{k}": v for k, v in values.items() if v is not None})


def log_flow(log: RunLog, flow: GradientFlow, since: int) -> None:
    """By time step at the end of training, and at the first time step against training step."""
    rows = np.flatnonzero(flow.steps >= since)
    sampled = rows[:: max(1, len(rows) // _FLOW_POINTS)]
    last = rows[-max(1, round(_LAST_SHARE * len(rows))) :]
    for layer, parts in flow.norms.items():
        for part, norms in parts.items():
            key = f"flow/{key_part(layer)}/{part}"
            with np.errstate(divide="ignore", invalid="ignore"):
                final = np.log10(np.nansum(norms[last], 0) / np.sum(~np.isnan(norms[last]), 0))
                first_step = np.log10(norms[sampled, 0])
            log.curve(f"{key}/log10_norm", range(len(final)), final)
            log.curve(f"{key}/log10_first_step", flow.steps[sampled], first_step)
    for path, norms in flow.weight_norms.items():
        log.curve(f"weight_grad_norm/{key_part(path)}", flow.steps[sampled], norms[sampled])


@dataclasses.dataclass(frozen=True)
class Artifacts:
    """Figures, and the numbers behind them. One that fails is `missed`, and the rest go on."""

    folder: Path
    missed: Missed

    def of_training(
        self, flow: GradientFlow, history: Mapping[int, Reach], context: Context | None
    ) -> None:
        """`history` is reach by training step."""
        self._write("measurements.npz", lambda path: _write_arrays(path, flow, history, context))
        if flow.layers:
            self._write("flow.png", lambda path: plot_flow(flow).savefig(path))
        if curves := {f"step {step:,}": reach for step, reach in history.items()}:
            self._write("reach.png", lambda path: plot_reach(curves, ordered=True).savefig(path))

    def of_context(self, context: Context, names: Sequence[str] | None) -> None:
        self._write("context.png", lambda path: plot_context(context).savefig(path))
        self._write("features.png", lambda path: plot_features(context, names).savefig(path))

    def of_diagnosis(
        self, diagnosis: Diagnosis, learned: bool, tokens: Sequence[str] | None
    ) -> None:
        reading, reach = f"{_NOT_LEARNED}\n" * (not learned) + f"{diagnosis}\n", diagnosis.reach
        self._write("reading.txt", lambda path: path.write_text(reading, encoding="utf-8"))
        if any(layer.time_scales is not None for layer in diagnosis.layers.values()):
            self._write("gates.png", lambda path: plot_gates(diagnosis).savefig(path))
        if tokens is not None:
            self._write("influence.png", lambda path: plot_influence(reach, tokens).savefig(path))

    def _write(self, name: str, writer: Callable[[Path], object]) -> None:
        draft = self.folder / f"draft-{name}"
        with self.missed.if_failing(name), warnings.catch_warnings():
            # Matplotlib draws a box for a character that its font lacks, and warns of each one.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            writer(draft)
            draft.rename(self.folder / name)
        draft.unlink(missing_ok=True)


def _write_arrays(
    path: Path, flow: GradientFlow, history: Mapping[int, Reach], context: Context | None
) -> None:
    arrays = {"flow/steps": flow.steps}
    for layer, parts in flow.norms.items():
        arrays |= {f"flow/{layer}/{part}": norms for part, norms in parts.items()}
    arrays |= {f"shares/{layer}": shares for layer, shares in flow.shares.items()}
    for step, reach in history.items():
        for field in ("lags", "log10_norm", "quartiles"):
            arrays[f"reach/{step}/{field}"] = getattr(reach, field)
    for field in ("kept", "effect", "by_feature", "bands") if context else ():
        arrays[f"context/{field}"] = getattr(context, field)
    np.savez(path, allow_pickle=False, **arrays)
