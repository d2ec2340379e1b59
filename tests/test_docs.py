"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import runpy
import shlex
from pathlib import Path

import pytest

from benchmarks import cases, keras_peer
from keras_gates.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = {
    "compare": {"--steps": "2", "--seeds": "1", "--units": "4"},
    "train": {"--steps": "2", "--units": "4"},
    "horizon": {"--steps": "2", "--max-length": "10", "--units": "4"},
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("keras-gates ") and line.split()[1] != "ui"]


def pages_with(examples):
    return pytest.mark.parametrize(
        "page", list(filter(examples, PAGES)), ids=lambda page: page.name
    )


@pages_with(lambda page: blocks(page, "python"))
def test_python_examples(page, workdir):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pages_with(commands)
def test_commands(page, workdir):
    data, lines = os.environ.get("KERAS_GATES_DATA"), commands(page)
    if not data and any("$DATA" in line for line in lines):
        pytest.skip("KERAS_GATES_DATA is not set")
    for text in blocks(page, "toml"):  # whose first line is a comment that names the file
        Path(text.split()[1]).write_text(text)
    for line in lines:
        words = shlex.split(line)[1:]
        for flag, value in QUICK.get(words[0], {}).items():
            if flag == "--units" and "--parameters" in words:  # the two exclude each other
                flag, value = "--parameters", "200"
            place = words.index(flag) if flag in words else len(words)
            words[place : place + 2] = flag, value
        assert main([word.replace("$DATA", data or "") for word in words]) == 0, line


@pages_with(lambda page: True)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_experiment(workdir, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["untrained_reach.py", "--length", "30"])
    runpy.run_path(str(ROOT / "experiments" / "untrained_reach.py"), run_name="__main__")
    assert re.search(r"rnn-sigmoid +vanishing", capsys.readouterr().out)
    assert (workdir / "untrained_reach.png").exists()


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("variant", sorted(set(cases.VARIANTS)))
def test_the_benchmarks_time_the_same_model_for_us_and_for_stock(variant):
    case = cases.Case("GRU", 3, 6, 2, 4, variant)
    ours, stock = (keras_peer.build(case, peer) for peer in ("ours", "stock"))
    ours.set_weights(stock.get_weights())
    x, y = case.data()
    assert ours.test_on_batch(x, y) == pytest.approx(stock.test_on_batch(x, y), rel=1e-4)
    assert ours.layers[-2].last_engine.name == "fused"
