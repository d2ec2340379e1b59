"""Runs every `scenario_*` function of every `*_scenarios.py` here, under `KERAS_BACKEND`.

A scenario asserts what it knows to be true. It may also yield (name, arrays), which must then be
the same as on TensorFlow. They are written to results.json. To run only some, name modules or
functions:

    KERAS_BACKEND=jax python tests/backends/run_scenarios.py hook_scenarios scenario_training
"""

import importlib
import json
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # as if it weren't installed; Keras imports it where it can

import pytest
from keras import ops, tree


def scenarios(wanted):
    for path in sorted(Path(__file__).parent.glob("*_scenarios.py")):
        if path.stem != Path(__file__).stem:
            for name, function in vars(importlib.import_module(path.stem)).items():
                if name.startswith("scenario_") and (not wanted or {name, path.stem} & wanted):
                    yield f"{path.stem}.{name}", function


def as_lists(arrays):
    return [ops.convert_to_numpy(array).tolist() for array in tree.flatten(arrays)]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*does not support masking")
    results, has_failed = {}, False
    for scenario, function in scenarios(set(sys.argv[1:])):
        start = time.process_time()
        try:
            results |= {f"{scenario}: {name}": as_lists(found) for name, found in function() or ()}
        except (Exception, pytest.fail.Exception):
            has_failed = True
            traceback.print_exc(file=sys.stdout)
        print(f"{time.process_time() - start:5.1f} s", scenario, flush=True)
    Path("results.json").write_text(json.dumps(results))
    sys.exit(has_failed)
