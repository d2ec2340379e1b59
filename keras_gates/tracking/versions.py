"""What a run was made with."""

import importlib.metadata
import platform


def versions(backend: str = "tensorflow") -> dict[str, str]:
    """`backend` is Keras'. Only with TensorFlow are data sets read."""
    datasets = ["tensorflow-datasets"] if backend == "tensorflow" else []
    libraries = ("keras-gates", "keras", backend, *datasets, "mlflow", "numpy")
    found = {f"version.{name}": importlib.metadata.version(name) for name in libraries}
    return found | {"version.python": platform.python_version()}
