"""Tables of our time beside the peers'."""

import dataclasses

from benchmarks import peers, report
from benchmarks.cases import DESIGN, Case, drawn

TRAINERS = ("stock", "xla", "jax", "torch")


def compare(title: str, interface: str, cases: list[Case], rivals: tuple[str, ...]) -> None:
    groups = {
        "against Keras": {"stock"},
        "against the fastest": set(rivals) - {"onnx"},
        "against ONNX Runtime": set(rivals) & {"onnx"},
    }
    groups = {name: group for name, group in groups.items() if group}
    everyone, ratios = ("ours", *rivals), []
    report.heading(title, ["ms a batch", *(peers.NAMES[peer] for peer in everyone), *groups])
    for case in cases:
        took = {peer: peers.measure(peer, interface, case) for peer in everyone}
        ratios.append([min(took[p] for p in group) / took["ours"] for group in groups.values()])
        report.row(case, *map(report.milliseconds, took.values()), *map(report.times, ratios[-1]))
    means = map(report.mean_ratio, zip(*ratios, strict=True))
    report.row("**geometric mean**", *[""] * len(everyone), *means)


def design(seed: int) -> None:
    compare("`fit`, on the shapes used for tuning", "fit", DESIGN, TRAINERS)


def fit(seed: int) -> None:
    compare("`fit`", "fit", drawn(seed, 21), TRAINERS)


def loop(seed: int) -> None:
    compare("A custom `tf.function` loop", "loop", drawn(seed, 7), ("stock", "xla", "torch"))


def eager(seed: int) -> None:
    cases = [dataclasses.replace(case, length=min(case.length, 300)) for case in drawn(seed, 7)]
    compare("An eager training step", "eager", cases, ("stock", "torch"))


def predict(seed: int) -> None:
    compare("`predict`", "predict", drawn(seed, 21), (*TRAINERS, "onnx"))


def backends(seed: int) -> None:
    """Our layers against stock ones, with the same backend and settings."""
    settings = {
        "TensorFlow XLA": ("tensorflow", "xla"),
        "JAX": ("jax", ""),
        "PyTorch": ("torch", ""),
    }
    processes = {name: peers.new_process(backend) for name, (backend, _) in settings.items()}
    for interface in ("fit", "predict"):
        report.heading("Against stock layers on the same backend", [f"`{interface}`", *settings])
        ratios = []
        for case in drawn(seed, 7):
            took = [
                [
                    peers.submit(processes[name], "keras_peer", interface, case, peer).result()
                    for peer in (f"ours {compiler}", f"stock {compiler}")
                ]
                for name, (_, compiler) in settings.items()
            ]
            ratios.append([stock / ours for ours, stock in took])
            cells = (f"{report.times(s / o)} ({report.milliseconds(o)} ms)" for o, s in took)
            report.row(case, *cells)
        report.row("**geometric mean**", *map(report.mean_ratio, zip(*ratios, strict=True)))
    for process in processes.values():
        process.shutdown()


def stream(seed: int) -> None:
    cases = [Case(c.cell, c.batch, 1, c.features, c.units) for c in drawn(seed, 6)]
    compare("One step at a time, with carried state", "stream", cases, (*TRAINERS, "onnx"))
