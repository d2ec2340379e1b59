"""Training one architecture on one task, as one MLflow run."""

import importlib
import math
import time
from pathlib import Path
from typing import Any

from keras_gates.models.build import SOURCE, parameter_count
from keras_gates.models.names import KINDS, parse
from keras_gates.study import predictor
from keras_gates.study.fitting import Fitting, Progress
from keras_gates.study.predictor import Predictor
from keras_gates.study.results import Result
from keras_gates.study.settings import Settings
from keras_gates.tasks.kinds.base import Codec, Sampling
from keras_gates.tasks.scores import Scores
from keras_gates.tasks.task import Task
from keras_gates.tracking.model import write_model
from keras_gates.tracking.recorder import Recorder
from keras_gates.tracking.run_log import RunLog
from keras_gates.tracking.store import Store
from keras_gates.tracking.versions import versions


def reach_options(codec: Codec) -> dict[str, Any]:
    """With an encoder, reach is measured across the bridge: by the source, from its end."""
    return {"source": SOURCE, "aligned": False} if codec.shape.form == "unaligned" else {}


def train_run(
    task: Task,
    name: str,
    settings: Settings,
    seed: int,
    store: Store,
    colour: str,
    progress: Progress,
) -> Result:
    """The run ends as FINISHED, as FAILED if it diverges or raises, or as KILLED on Ctrl-C."""
    fitting = Fitting(task, name, settings, seed)
    log = RunLog.new(store, f"{name} (seed {seed})" if seed else name, {"mlflow.runColor": colour})
    status = "FAILED"
    try:
        log.params(
            {"task": task.name, "dataset": task.dataset, "length": task.codec.length}
            | {"model": name, "seed": seed, **fitting.settings}
            | {"parameters": parameter_count(fitting.model), **versions()}
        )
        result = _train(fitting, name, log, progress)
        log.tags({"outcome": result.status, "engine": result.engine})
        status = "FINISHED" if result.status == "finished" else "FAILED"
        return result
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        log.close(status)


def _train(fitting: Fitting, name: str, log: RunLog, progress: Progress) -> Result:
    task, model, codec = fitting.task, fitting.model, fitting.task.codec
    x, y = task.sample()
    # Swapping histories needs a target that follows from the first input's last steps.
    swappable = codec.shape.form in ("aligned", "many-to-one") and len(y) > 1
    every, tokens = fitting.settings["flow_every"], codec.spell(x[0])
    recorder = Recorder(
        x, y if swappable else None, every=every, tokens=tokens, **reach_options(codec)
    )
    recorder.log = log

    def on_validation(scores: Scores) -> None:
        log.metrics({f"validation/{key}": value for key, value in scores.items()}, fitting.step)

    started = time.perf_counter()
    fitting.run([recorder], progress, on_validation)
    facts: dict[str, Any] = {
        "model": name,
        "seed": fitting.seed,
        "run_id": log.run_id,
        "units": fitting.settings["units"],
        "parameters": parameter_count(model),
        "engine": fitting.engine,
        "steps": fitting.step,
        "seconds": time.perf_counter() - started,
    }
    if fitting.diverged:
        return Result(status="diverged", metrics={codec.metric: math.nan}, **facts)

    metrics = fitting.evaluate("test")
    summary = {f"test/{key}": value for key, value in metrics.items()}
    summary |= {f"test_baseline/{key}": value for key, value in task.baseline.items()}
    log.metrics(summary | {"best_step": fitting.best_step, "seconds": facts["seconds"]})
    recorder.finish()
    trained = Predictor(model, codec, name, task.reading)
    with log.artifacts() as folder:
        write_model(
            folder / "model", trained.save, predictor.__name__, vars(Sampling()), _own_code(name)
        )
    reach = recorder.diagnosis.reach if recorder.diagnosis else None
    context = recorder.context.steps if recorder.context else None
    return Result(
        status="finished", metrics=metrics, context=context, reach=reach, predictor=trained, **facts
    )


def _own_code(name: str) -> list[Path]:
    """The module or package of a cell of the user's, which its MLflow model needs."""
    if (cell := parse(name).cell) in KINDS:
        return []
    module = importlib.import_module(cell.partition(":")[0].partition(".")[0])
    if module.__name__ == "__main__":  # a script or notebook, which can't be imported again
        return []
    return list(map(Path, getattr(module, "__path__", None) or [str(module.__file__)]))
