"""Each peer in a process of its own, since Keras takes one backend and thread pools interfere."""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import sys
import warnings
from typing import Any

NAMES = {
    "ours": "keras-gates",
    "stock": "Keras",
    "xla": "Keras XLA",
    "jax": "Keras JAX",
    "torch": "torch.nn",
    "onnx": "ONNX Runtime",
}


def _prepare(backend: str, checkout: str | None) -> None:
    os.environ["KERAS_BACKEND"] = backend
    if checkout:
        sys.path.insert(0, checkout)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # errors come back as exceptions
    warnings.simplefilter("ignore")


def _call(module: str, function: str, *args: Any) -> Any:
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args)


def new_process(
    backend: str = "tensorflow", checkout: str | None = None
) -> concurrent.futures.Executor:
    """With a `checkout`, the process imports keras-gates from there."""
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, _prepare, (backend, checkout))


@functools.cache
def _process(peer: str) -> concurrent.futures.Executor:
    return new_process("jax" if peer == "jax" else "tensorflow")


def submit(
    process: concurrent.futures.Executor, module: str, function: str, *args: Any
) -> concurrent.futures.Future:
    return process.submit(_call, module, function, *args)


def call(peer: str, module: str, function: str, *args: Any) -> Any:
    return submit(_process(peer), module, function, *args).result()


def call_afresh(module: str, function: str, *args: Any) -> concurrent.futures.Future:
    """Start the call in a process that has done nothing else."""
    process = new_process()
    future = submit(process, module, function, *args)
    process.shutdown(wait=False)
    return future


def measure(peer: str, interface: str, case: Any) -> float:
    """Seconds for one batch through `interface`."""
    module = "torch_peer" if peer in ("torch", "onnx") else "keras_peer"
    return call(peer, module, interface, case, peer)
