"""Each module's source as it was when Python loaded it. The file may have been edited since.

Python keeps no such copy, so `import keras_gates` starts keeping them here. Installed libraries
are many and rarely change, so for them only the time is noted.
"""

import contextlib
import importlib.machinery
import os
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"
_PACKAGE = str(Path(__file__).parents[1])

_copies: dict[Path, bytes] = {}
_imported_at: dict[str, float] = {}


def is_installed(path: str) -> bool:
    """Whether this is the standard library's, or another library's than ours."""
    in_library = "site-packages" in path or "dist-packages" in path
    return (in_library or path.startswith(_STANDARD_LIBRARY)) and not path.startswith(_PACKAGE)


def keep_from_now_on() -> None:
    if any(type(finder).__module__ == __name__ for finder in sys.meta_path):  # after a reload
        return
    sys.meta_path.insert(0, _Witness())
    being_imported = {
        frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())
    }
    for file, name in _loaded_files().items():
        if is_installed(file):
            continue
        is_fresh = file in being_imported or file.startswith(_PACKAGE)
        if is_fresh or _is_older_than_its_import(file, name):
            _keep(file)


def loaded(files: Iterable[Path]) -> dict[Path, str]:
    """Those of the files that have been imported, with their modules' names."""
    # There are some 10,000 modules, too many to make a `Path` of each.
    modules = {_spelling(file): name for file, name in _loaded_files().items()}
    return {file: modules[key] for file in files if (key := _spelling(file)) in modules}


def _spelling(file: str | Path) -> str:
    return os.path.normcase(os.path.normpath(file))


def as_loaded(file: Path, module: str) -> bytes | None:
    """The source of a module that has been imported, or None if it can't be known any more."""
    if file in _copies:
        return _copies[file]
    return file.read_bytes() if _is_older_than_its_import(str(file), module) else None


class _Witness:
    """A finder that finds nothing, but is asked before each import and reload."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        _imported_at[name] = time.time()
        # Another finder may own this import, so nothing here may fail it. Without a copy, the
        # time tells whether the file is what was loaded.
        with contextlib.suppress(Exception):
            if path is None or not all(map(is_installed, path)):
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                if spec and spec.origin and not is_installed(spec.origin):
                    _keep(spec.origin)


def _keep(file: str) -> None:
    if file.endswith(".py"):
        with contextlib.suppress(OSError):  # such as a module in a zip file
            _copies[Path(file)] = Path(file).read_bytes()


def _loaded_files() -> dict[str, str]:
    files = {}
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(AttributeError):  # plain `getattr` would wake a lazy module
            if isinstance(file := object.__getattribute__(module, "__file__"), str):
                files[file] = name
    return files


def _is_older_than_its_import(file: str, module: str) -> bool:
    try:
        status = Path(file).stat()
    except OSError:
        return False
    # An installer may set the time of modification back, but not that of the last change.
    changed = status.st_mtime if sys.platform == "win32" else status.st_ctime
    return changed < (_imported_at.get(module) or _process_start())


def _process_start() -> float:
    import psutil

    return psutil.Process().create_time() + 1  # Linux rounds it down, by up to a second
