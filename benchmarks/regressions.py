"""This checkout beside another, such as the last release, on every shape of the other sections.

    git worktree add ../before COMMIT
    python -m benchmarks.regressions ../before [fit predict ...]

Both sides keep their model, and take short rounds in turns, so that drift hits them alike.
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

from benchmarks import peers, report
from benchmarks.cases import DESIGN, Case, drawn

ROUNDS = 9


def shapes(seed: int) -> dict[str, list[Case]]:
    large = drawn(seed, 9, least_batch=32, least_units=128)
    few = drawn(seed, 7)
    return {
        "fit": DESIGN + drawn(seed, 21) + [dataclasses.replace(c, variant="plain") for c in large],
        "predict": drawn(seed, 21),
        "loop": few,
        "eager": [dataclasses.replace(case, length=min(case.length, 300)) for case in few],
        "stream": [Case(c.cell, c.batch, 1, c.features, c.units) for c in drawn(seed, 6)],
    }


def times(checkouts: list[str], interface: str, cases: list[Case], backend: str) -> None:
    processes = [peers.new_process(backend, checkout) for checkout in checkouts]
    report.heading(f"`{interface}`", ["ms a batch", "now", "before", "median ratio of the rounds"])
    ratios = []
    for case in cases:
        rounds = [
            [
                peers.submit(p, "keras_peer", "one_round", interface, case).result()
                for p in processes
            ]
            for _ in range(ROUNDS)
        ]
        ratios.append(statistics.median(before / now for now, before in rounds))
        took = [report.milliseconds(statistics.median(side)) for side in zip(*rounds, strict=True)]
        report.row(case, *took, report.times(ratios[-1]))
    report.row("**geometric mean**", "", "", report.mean_ratio(ratios))
    for process in processes:
        process.shutdown()


def memory(checkouts: list[str]) -> None:
    report.heading("Growth of the peak memory", ["MiB", "now", "before"])
    training = [Case(cell, 32, 3000, 8, 128) for cell in ("SimpleRNN", "LSTM", "GRU")]
    longest = Case("LSTM", 32, 100_000, 1, 128)
    cases = [*((c, "train_on_batch") for c in (*training, longest)), (longest, "predict_on_batch")]
    for case, method in cases:
        sizes = []
        for checkout in checkouts:
            with peers.new_process(checkout=checkout) as process:
                found = peers.submit(process, "probes", "peak_memory", case, "ours", method)
                sizes.append(found.result()[1] >> 20)
        report.row(f"`{method}`, {case}", *sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.regressions", description=__doc__)
    parser.add_argument("before", type=Path, help="the other checkout")
    parser.add_argument("sections", nargs="*", help="default: each interface, and memory")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--backend", default="tensorflow")
    arguments = parser.parse_args()
    if not (arguments.before / "keras_gates").is_dir():
        parser.error(f"{arguments.before} holds no keras_gates")
    both = [str(Path(__file__).parents[1]), str(arguments.before.resolve())]
    for name in arguments.sections or [*shapes(arguments.seed), "memory"]:
        if name == "memory":
            memory(both)
        else:
            times(both, name, shapes(arguments.seed)[name], arguments.backend)
