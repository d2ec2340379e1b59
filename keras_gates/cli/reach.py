"""The command `reach`."""

import dataclasses
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gates.cli import terminal
from keras_gates.cli.inputs import ARRAY_SUFFIXES, read_arrays, read_records
from keras_gates.errors import InputError
from keras_gates.models.build import loss_for
from keras_gates.reach.context_curve import WINDOW_SHARE, Context
from keras_gates.reach.diagnosis import Diagnosis, diagnose
from keras_gates.study.measuring import feature_names, reach_options, sample_of
from keras_gates.study.predictor import Predictor, description, load_model
from keras_gates.tasks.kinds.synthetic import Synthetic

_DRAWN_EXAMPLES, _DRAWN_STEPS = 1024, 2**20  # of a synthetic task, at most
# The library asks its questions in Python's terms.
_AS_FLAGS = {
    "`aligned=True`": "--aligned",
    "`aligned=False`": "--no-aligned",
    r"`time_axis=(\d)`": r"--time-axis \1",
    "(Argument )?`time_axis`": "--time-axis",
    "(Argument )?`(source|position)=?`": r"--\2",
}


@dataclasses.dataclass(frozen=True)
class _Job:
    """A model, its examples, and what is known of how to measure it."""

    model: keras.Model
    x: Any
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    features: list[str] | None = None


def _job(arguments: Namespace) -> _Job:
    path = Path(arguments.data)
    if description(arguments.saved) is None:
        if path.suffix.lower() not in ARRAY_SUFFIXES:
            raise InputError(
                f"{arguments.saved} has no vocabulary or scaling, so its inputs must be arrays. "
                "Save them with `numpy.save`, and pass that .npy file."
            )
        return _Job(x=read_arrays(path), model=load_model(arguments.saved, arguments.cell))
    trained = Predictor.load(arguments.saved, arguments.cell)
    codec = trained.codec
    records: Any
    if isinstance(codec, Synthetic) and arguments.data == codec.kind:
        count = min(_DRAWN_EXAMPLES, _DRAWN_STEPS // codec.length)
        records = codec.draw(count, np.random.default_rng(0))
    elif codec.kind == "generation":
        records = read_records(trained, path, arguments, "classification")
        if not records.labels:
            raise InputError(f"{path} has no labels, and a generation model starts from one.")
    else:
        records = read_records(trained, path, arguments, codec.kind)
    trained.model.compile(loss=loss_for(codec.shape))  # which says that its outputs are logits
    sample = sample_of(codec, codec.encode(records), codec.has_targets(records))
    return _Job(trained.model, sample, reach_options(codec), feature_names(codec))


def _diagnosis(job: _Job, arguments: Namespace) -> Diagnosis:
    flags = {n: getattr(arguments, n) for n in ("position", "source", "aligned", "time_axis")}
    options = job.options | {name: value for name, value in flags.items() if value is not None}
    try:
        return diagnose(job.model, job.x, **options)
    except InputError as error:
        message = str(error)
        for words, flag in _AS_FLAGS.items():
            message = re.sub(words, flag, message)
        raise InputError(message) from error


def _fields(measure: object, *names: str) -> dict[str, Any]:
    values = {name: getattr(measure, name) for name in names}
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in values.items()}


def _context_json(context: Context, features: list[str] | None) -> dict[str, Any]:
    window = {
        "steps": context.steps_for(WINDOW_SHARE),
        "interval": context.interval_for(WINDOW_SHARE),
        "censored": context.censored_for(WINDOW_SHARE),
    }
    numbers = _fields(context, "steps", "interval", "censored", "gain", "standard_error")
    curves = _fields(context, "kept", "effect", "bands", "by_feature")
    return numbers | {"window": window} | curves | {"features": features}


def reach(arguments: Namespace) -> None:
    job = _job(arguments)
    diagnosis = _diagnosis(job, arguments)
    if arguments.figure:
        from keras_gates.plots.overview import plot_diagnosis

        plot_diagnosis(diagnosis, job.features).savefig(arguments.figure)
    if not arguments.json:
        print(diagnosis)
        return
    gradient = ("steps", "decay", "regime", "censored", "lags", "log10_norm")
    dynamics = ("lyapunov", "spectral_radius", "saturated", "slope")
    terminal.print_json(
        {
            "context": diagnosis.context and _context_json(diagnosis.context, job.features),
            "reach": _fields(diagnosis.reach, *gradient),
            "layers": {name: _fields(layer, *dynamics) for name, layer in diagnosis.layers.items()},
            "causes": [_fields(cause, "name", "evidence", "remedy") for cause in diagnosis.causes],
        }
    )
