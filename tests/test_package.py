"""What importing costs, and that imports only point down."""

import ast
import graphlib
from pathlib import Path

import pytest
from support import run_python

import keras_gates as kg

PACKAGE = Path(kg.__file__).parent
ROOMS = [
    "errors",
    "compiler",
    "framework",
    "cells",
    "engines",
    "layers",
    "hooks",
    "reach",
    "models",
    "tasks",
    "plots",
    "tracking",
    "study",
    "cli",
]
HEAVY = {"tensorflow", "keras", "mlflow", "tensorflow_datasets", "matplotlib"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # What is imported from a package may be one of its modules.
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                file = PACKAGE.parent.joinpath(*name.split("."))
                yield name if file.is_dir() or file.with_suffix(".py").exists() else node.module


@pytest.mark.parametrize("room", ROOMS[1:])
def test_imports_point_down(room):
    names = {name for path in (PACKAGE / room).rglob("*.py") for name in imports(path)}
    used = {name.split(".")[1] for name in names if name.startswith("keras_gates.")}
    assert used <= set(ROOMS[: ROOMS.index(room) + 1])
    for library, home in {
        "mlflow": "tracking",
        "matplotlib": "plots",
        "tensorflow_datasets": "tasks",
    }.items():
        assert room == home or library not in {name.split(".")[0] for name in names}
    assert room == "framework" or not any(
        n.startswith(("keras.src", "tensorflow.python")) for n in names
    )


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checkers count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set(imports(path)) for name, path in paths.items()}
    assert "keras_gates.reach.examples" in graph["keras_gates.reach.diagnosis"]
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that lists the circle


def test_the_compiler_imports_no_framework():
    names = {name for path in (PACKAGE / "compiler").rglob("*.py") for name in imports(path)}
    assert not {name.split(".")[0] for name in names} & {*HEAVY, "jax", "torch"}


def loaded_by(code):
    return set(run_python(f"import sys\n{code}\nprint(*sys.modules)").split()) & HEAVY


def test_the_package_and_its_help_load_no_framework():
    code = "from keras_gates.cli import arguments, listing, main; arguments.parser().format_help()"
    assert not loaded_by(code)


def test_layers_and_measures_load_neither_mlflow_nor_datasets():
    assert not loaded_by("from keras_gates import LSTM, GradientFlow, measure_reach") & {
        "mlflow",
        "tensorflow_datasets",
    }


@pytest.mark.parametrize(
    "module", ["framework.private", "cells.modern", "engines.fused", "layers.base"]
)
def test_any_module_can_be_the_first_import(module):
    code = f"import keras_gates.{module}, keras; print(keras.saving.get_custom_objects())"
    assert "keras_gates>LSTM" in run_python(code)


def test_every_public_name_is_documented():
    assert [name for name in kg.__all__ if not getattr(kg, name).__doc__] == []
