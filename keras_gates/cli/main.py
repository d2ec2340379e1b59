"""The command's entry point: runs a subcommand, and turns what goes wrong into one line."""

import contextlib
import gc
import importlib
import io
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from keras_gates.cli import streams, terminal
from keras_gates.cli.arguments import parse
from keras_gates.errors import InputError

BAD_INPUT, BUG, INTERRUPTED = 2, 70, 130

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # the default takes minutes
}


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, the command is the whole process."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever keras.json says
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    named = (
        vars(each).get(n) for each in arguments.comparisons for n in ("models", "model", "cell")
    )
    if any(":" in str(name) for name in named):
        sys.path.append(os.curdir)  # for the user's own cells
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a character
    with contextlib.nullcontext() if arguments.verbose else streams.without_noise():
        status = _run(arguments)
    if argv is None:
        gc.freeze()  # or the exit spends over a second searching the libraries for garbage
        if _wants_json(arguments):
            streams.close_stdout()
    return status


def _wants_json(arguments: Namespace) -> bool:
    return getattr(arguments, "json", False)


def _run(arguments: Namespace) -> int:
    module, function = arguments.command
    try:
        with streams.only_json() if _wants_json(arguments) else contextlib.nullcontext():
            command = getattr(importlib.import_module(f"keras_gates.cli.{module}"), function)
            return command(arguments) or 0
    except KeyboardInterrupt:
        terminal.note("Interrupted.")
        return INTERRUPTED
    except Exception as error:
        line = _for_the_user(error)
        if arguments.verbose or line is None:
            terminal.note(traceback.format_exc().rstrip())
        if line is None:
            terminal.note("keras-gates: this is a bug, in keras-gates or in a cell of your own.")
            return BUG
        terminal.note(f"keras-gates: {' '.join(line.split())}")
        return BAD_INPUT


def _for_the_user(error: Exception) -> str | None:
    """What to say of an error that is the user's to mend. None for a bug."""
    # By name, since importing TensorFlow or MLflow for their exceptions takes seconds.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, InputError | OSError) or "MlflowException" in kinds:
        return str(error)
    if isinstance(error, MemoryError) or "ResourceExhaustedError" in kinds:
        return "There is not enough memory for this. Lower --units, --batch-size or --length."
    return None
