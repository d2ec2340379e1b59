"""The code that trains a model: ours, the user's cell with what it imports, and the frameworks."""

import ast
import contextlib
import functools
import importlib.util
import os
import sys
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_gates.models.build import own_cell
from keras_gates.models.names import KINDS, parse
from keras_gates.study import sources
from keras_gates.study.live_code import LiveCode
from keras_gates.tasks.digest import digest

_FRAMEWORKS = ("keras", "tensorflow", "numpy", "llvmlite")
_NATIVE = (".so", ".pyd", ".dylib", ".dll")
_CODE = (".py", ".pyi", *_NATIVE)
_NOT_CODE = ("__pycache__", "mlruns")


class Code:
    """All that runs for one architecture.

    Attributes:
        digest: equal in two processes only if they run the same. Where that can't be known, it is
            one that never recurs.
    """

    def __init__(self, architecture: str) -> None:
        self._paths = _files_of("keras_gates")  # by their path from the import root
        self._libraries = set(_FRAMEWORKS)
        self._is_in_script = False
        live = None
        if (cell := parse(architecture).cell) not in KINDS:
            live = LiveCode(own_cell(cell))
            self._add_users_code(cell.partition(":")[0], live.modules)
        self._contents = self._read()

        edited = [
            path for name, path in self._paths.items() if self._contents[name] != _on_disk(path)
        ]
        if edited:
            warnings.warn(
                f"{edited[0]} was written after Python started, and may not be the code that was "
                "loaded, so no stored run is read back. Restart Python to train what it now holds.",
                stacklevel=1,
            )
        if edited or self._is_in_script:
            self.digest = uuid.uuid4().hex
            return
        files = sorted((name.as_posix(), content) for name, content in self._contents.items())
        libraries = [_of_library(name) for name in sorted(self._libraries)]
        numerics = [keras.config.floatx(), keras.config.epsilon()]
        self.digest = digest([files, live and live.digest, libraries, numerics])

    def files(self) -> dict[Path, bytes]:
        """What a saved model needs beside installed libraries, by path from the import root."""
        return {name: content for name, content in self._read().items() if content is not None}

    def is_what_ran(self) -> bool:
        """False if a file was edited after the digest was made, and imported after that."""
        loaded, now = sources.loaded(self._paths.values()), self._read()
        return all(now[name] == self._contents[name] for name in now if self._paths[name] in loaded)

    def _read(self) -> dict[Path, bytes | None]:
        loaded = sources.loaded(self._paths.values())
        return {
            name: sources.as_loaded(path, loaded[path]) if path in loaded else _on_disk(path)
            for name, path in self._paths.items()
        }

    def _add_users_code(self, module: str, used: set[str]) -> None:
        """The cell's module or package, and in turn whatever those import."""
        own = module.partition(".")[0]
        pending, seen = {own, *(name.partition(".")[0] for name in used)}, {"keras_gates"}
        self._is_in_script = "__main__" in pending
        while pending := pending - seen - {"__main__"}:
            seen.add(name := pending.pop())
            places = _places(name)
            if name != own and all(sources.is_installed(str(place)) for place in places):
                if places and name not in sys.stdlib_module_names:
                    self._libraries.add(name)
                continue
            self._paths |= (files := _files_of(name))
            self._is_in_script |= not files
            for file in files.values():
                pending.update(_imports(file))


def _places(name: str) -> list[Path]:
    """A top-level module's file, or a package's folders."""
    with contextlib.suppress(ValueError):  # a module that was made in memory
        if spec := importlib.util.find_spec(name):
            file = [spec.origin] if spec.has_location and spec.origin else []
            return [Path(place) for place in spec.submodule_search_locations or file]
    return []


def _walk(folder: Path, skipped: tuple[str, ...] = _NOT_CODE) -> Iterator[Path]:
    """Hidden files are left out: that is where credentials are kept."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
        yield from (Path(parent, name) for name in sorted(files) if name[0] != ".")


def _files_of(name: str) -> dict[Path, Path]:
    """A module, or a package's code and those of its other files that the code names."""
    found = {}
    for place in _places(name):
        if not place.is_dir():
            found[Path(place.name)] = place
            continue
        files = list(_walk(place))
        text = b"".join(_on_disk(file) or b"" for file in files if file.suffix == ".py")
        for file in files:
            if file.suffix in _CODE or os.fsencode(file.name) in text:
                found[name / file.relative_to(place)] = file
    return found


def _on_disk(file: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return file.read_bytes()
    return None


def _imports(file: Path) -> Iterator[str]:
    """The top-level names that a file imports, even inside its functions."""
    if file.suffix != ".py":
        return
    source = sources.as_loaded(file, file.stem) or _on_disk(file) or b""
    with contextlib.suppress(SyntaxError, ValueError):  # then it can't have run
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


@functools.cache
def _of_library(name: str) -> str:
    """Its Python files, and the sizes of its binaries, which would take seconds to read.

    The version that a framework reports tells the one in memory from one installed since.
    """
    files: list[object] = []
    for place in _places(name):
        for file in _walk(place, (*_NOT_CODE, "include", "tests")) if place.is_dir() else [place]:
            if file.suffix == ".py":
                files.append(digest(_on_disk(file)))
            elif set(file.suffixes) & set(_NATIVE):
                files.append(file.stat().st_size)
    version = importlib.import_module(name).__version__ if name in _FRAMEWORKS else None
    return digest([name, version, files])
