"""What a run was made with."""

import importlib.metadata
import platform

_LIBRARIES = ("keras-gates", "keras", "tensorflow", "tensorflow-datasets", "mlflow", "numpy")


def versions() -> dict[str, str]:
    found = {f"version.{name}": importlib.metadata.version(name) for name in _LIBRARIES}
    return found | {"version.python": platform.python_version()}
