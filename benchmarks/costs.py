"""Tables of efficiency, overheads and scale."""

import dataclasses
import os
import statistics
import time
from pathlib import Path

from benchmarks import peers, report
from benchmarks.cases import Case, drawn

CELLS = (
    *("SimpleRNN", "LSTM", "GRU", "GRU(reset_after=False)", "SigmoidRNN", "IRNN", "ChronoLSTM"),
    *("LeakyRNN", "JANET", "IndRNN", "MinGRU", "LRU", "SLSTM", "JordanRNN", "SkipRNN"),
    *("DeepTransitionRNN", "LMU", "PeepholeLSTM", "LayerNormLSTM", "DeltaNet"),
)


def rate(seed: int) -> None:
    limit, shares = peers.call_afresh("probes", "matrix_rate").result(), []
    title = f"Share of the matrix-product rate ({limit / 1e9:.0f} GFLOP/s)"
    report.heading(title, ["", "`fit`, ms", "share", "gradients alone, ms", "share"])
    for case in drawn(seed, 9, least_batch=32, least_units=128):
        case = dataclasses.replace(case, variant="plain", sequences=False)
        took = [peers.measure("ours", "fit", case), peers.call("ours", "probes", "gradients", case)]
        shares.append([case.training_flops / seconds / limit for seconds in took])
        whole, alone = (
            (report.milliseconds(t), f"{s:.0%}") for t, s in zip(took, shares[-1], strict=True)
        )
        report.row(case, *whole, *alone)
    whole, alone = (f"**{statistics.geometric_mean(s):.0%}**" for s in zip(*shares, strict=True))
    report.row("**geometric mean**", "", whole, "", alone)


def hooks(seed: int) -> None:
    columns = [f"{name}{how}" for name in ("ours", "stock") for how in ("", ", hooked", ", ratio")]
    report.heading("`GradientFlow` at every step", ["ms a batch", *columns])
    ratios = []
    for case in drawn(seed, 7):
        pairs = [peers.call(p, "probes", "fit_with_hooks", case, p) for p in ("ours", "stock")]
        ratios.append([hooked / plain for plain, hooked in pairs])
        cells = [(*map(report.milliseconds, p), report.times(p[1] / p[0])) for p in pairs]
        report.row(case, *cells[0], *cells[1])
    ours, stock = map(report.mean_ratio, zip(*ratios, strict=True))
    report.row("**geometric mean**", "", "", ours, "", "", stock)


def cells(seed: int) -> None:
    cases = [Case("LSTM", 32, 200, 16, 64), Case("LSTM", 16, 500, 32, 100)]
    shapes = [str(case).removeprefix("LSTM ") for case in cases]
    report.heading(
        "A cell in `kg.RNN` against the same cell in `keras.layers.RNN`", ["`fit`", *shapes]
    )
    for name in CELLS:
        ratios = []
        for case in cases:
            ours, stock = (
                peers.call("ours", "probes", "cell_step", name, case, f) for f in (True, False)
            )
            ratios.append(f"{report.times(stock / ours)} ({report.milliseconds(ours)} ms)")
        report.row(name, *ratios)


def _memory(case: Case, peer: str = "ours", method: str = "train_on_batch") -> tuple[int, int]:
    return peers.call_afresh("probes", "peak_memory", case, peer, method).result()


def memory(seed: int) -> None:
    report.heading("Memory", ["MiB", "keras-gates", "Keras", "ratio"])
    for cell in ("SimpleRNN", "LSTM", "GRU"):
        case = Case(cell, 32, 3000, 8, 128)
        ours, stock = (_memory(case, peer)[1] for peer in ("ours", "stock"))
        report.row(f"extra in training, {case}", ours >> 20, stock >> 20, f"{ours / stock:.2f}")
    case = Case("LSTM", 32, 100_000, 1, 128)
    report.row(f"whole process in training, {case}", _memory(case)[0] >> 20, "", "")
    extra, states = peers.call_afresh("probes", "long_matrix_state", 4000).result()
    name = f"extra in training, DeltaNet 32×4000×8→128, whose states come to {states >> 20}"
    report.row(name, extra >> 20, "", "")
    for length in (10_000, 100_000):
        case = dataclasses.replace(case, length=length)
        report.row(
            f"extra in `predict`, {case}", _memory(case, method="predict_on_batch")[1] >> 20, "", ""
        )


def scale(seed: int) -> None:
    report.heading("Scale", ["", "measured"])
    for length in (1000, 4000, 16_000):
        took = peers.measure("ours", "loop", case := Case("LSTM", 32, length, 1, 128))
        report.row(f"a time step of {case}", f"{took / length * 1e6:.0f} µs")

    def together(count: int) -> float:
        case, start = Case("LSTM", 32, 200, 16, 128), time.time() + 15
        steps = [peers.call_afresh("probes", "steady_step", case, start) for _ in range(count)]
        return max(step.result() for step in steps)

    report.row(
        "a step of two trainings side by side, against one", report.times(together(2) / together(1))
    )
    faint, steady = (peers.call("ours", "probes", "step_with_gain", gain) for gain in (0.98, 1.0))
    report.row("a step whose gradient passes through denormals", report.times(faint / steady))
    for cell in ("SimpleRNN", "LSTM", "GRU", "LayerNormLSTM", "DeltaNet"):
        extra = peers.call_afresh("probes", "first_call", cell).result()
        report.row(f"first call of {cell}, forward and backward", f"+{extra:.1f} s")
    for interface in ("fit", "predict"):
        took = peers.call("ours", "probes", "keras_alone", interface)
        report.row(f"a `{interface}` batch of one dense layer", f"{report.milliseconds(took)} ms")
    took = peers.call_afresh("probes", "reach_seconds").result()
    report.row("`measure_reach`, 256×1000×8 through a stock LSTM(128)", f"{took:.1f} s")


def measuring(seed: int) -> None:
    report.heading("Measuring", ["", "`predict`, s", "`measure_context`", "`diagnose`"])
    for library, *sizes, sequences in (
        ("ours", 1024, 500, 128, False),
        ("stock", 1024, 500, 128, False),
        ("ours", 1024, 500, 128, True),
        ("ours", 256, 50, 32, False),
    ):
        predict, *took = peers.call_afresh(
            "probes", "context_seconds", library, *sizes, sequences
        ).result()
        name = "{} LSTM {}×{}×8→{}".format(library, *sizes) + " sequences" * sequences
        report.row(name, f"{predict:.2f}", *(f"{t:.1f} s, {t / predict:.0f} passes" for t in took))
    whole, measures = peers.call_afresh("probes", "measuring_share").result()
    share = measures / whole
    print(f"\nMeasuring takes {measures:.1f} s of bare `compare`'s {whole:.0f} s: {share:.0%}.")


def pipeline(seed: int) -> None:
    tasks: list[tuple[list[str], dict]] = [(["adding"], {})]
    if data := os.environ.get("KERAS_GATES_DATA"):
        names = (
            "tiny_shakespeare/input.txt",
            "ud_english_atis",
            "banking77/train.csv",
            "cmudict/cmudict.dict",
            "spoken_digits",
        )
        tasks += [([str(Path(data, name))], {}) for name in names]
        tasks.append(([str(Path(data, "beijing_pm25/pollution.csv"))], {"target": "pm2.5"}))
    report.heading("The input pipeline", ["ms", "making a batch", "training on it", "share"])
    for source, options in tasks:
        making, training = peers.call("ours", "probes", "input_share", source, options)
        times = map(report.milliseconds, (making, training))
        report.row(Path(source[0]).name, *times, f"{making / training:.0%}")
