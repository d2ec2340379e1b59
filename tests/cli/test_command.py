"""The command, as a user runs it."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request

import keras
import mlflow
import numpy as np
import pytest
import samples
from support import sum_rnn

from keras_gates.tracking.store import default_uri

COMMAND = [sys.executable, "-m", "keras_gates"]
QUICK = ["--steps", "40", "--units", "8"]
OWN_CELL = """
import keras_gates as kg
from keras import ops

class Minimal(kg.Cell):
    gates = ("f", "h")

    def update(self, x, r, state, w):
        f = ops.sigmoid(x.f + r.f)
        return f * state.h + (1 - f) * ops.tanh(x.h + r.h)
"""


def shell(*arguments):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )


def shell_after(code, *arguments, **options):
    """The command, in a process that has first run `code`."""
    program = f"{textwrap.dedent(code)}\nimport keras_gates.__main__"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def statuses():
    client = mlflow.MlflowClient(default_uri())
    runs = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    return sorted(run.info.status for run in runs)


def test_compare_as_json_without_noise_and_then_the_ui(workdir):
    done = shell(
        "compare",
        samples.text(workdir),
        "--models",
        "rnn,lstm,gru",
        "--length",
        10,
        *QUICK,
        "--json",
    )
    document = json.loads(done.stdout)
    assert done.returncode == 0
    assert all(line.startswith(("words.txt: ", "[")) for line in done.stderr.splitlines())
    assert document["task"]["kind"] == "text"
    assert [(run["model"], run["engine"]) for run in document["runs"]] == [
        (m, "fused") for m in ("rnn", "lstm", "gru")
    ]
    for run in document["runs"]:
        assert run["metrics"]["bits_per_char"] < document["task"]["baseline"]["bits_per_char"] + 1
        assert {"steps", "decay", "regime"} <= set(run["reach"])
    assert (workdir / document["figure"]).read_bytes().startswith(b"\x89PNG")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with subprocess.Popen(
        [*COMMAND, "ui", "--port", port], stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            name, link = ui.stdout.readline().split()
            address, _, page = link.partition("/#")
            assert (name, address.rpartition(":")[0]) == ("words.txt:", "http://127.0.0.1")
            assert page == "/experiments/1/runs?compareRunsMode=CHART&workflowType=machine_learning"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{address}/api/2.0/mlflow/runs/get?run_id={run['run_id']}") as answer:
                assert json.load(answer)["run"]["info"]["run_name"] == "gru"
        finally:
            ui.terminate()
    with pytest.raises(OSError):
        direct.open(f"{address}/health", timeout=2)


def test_the_table_with_seeds_and_equal_sizes(command):
    status, out, _ = command(
        "compare",
        "--length",
        11,
        "--models",
        "rnn, gru",
        "--steps",
        20,
        "--parameters",
        500,
        "--seeds",
        2,
        "--truncate",
        4,
    )
    rows = {line.split()[0]: line for line in out.splitlines() if line.strip()}
    assert status == 0 and "(no" in rows and " to " in rows["gru"]
    assert [abs(int(rows[name].split()[-3]) - 500) < 45 for name in ("rnn", "gru")] == [True, True]
    assert statuses() == ["FINISHED"] * 4


def test_ctrl_c_keeps_what_has_finished(workdir):
    arguments = [
        "compare",
        "--length",
        "11",
        "--models",
        "rnn,lmu",
        "--steps",
        "600",
        "--units",
        "4",
        "--json",
    ]
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "engine)" in line)
        while len(statuses()) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert process.returncode == 130 and "Traceback" not in err
    assert [run["model"] for run in json.loads(out)["runs"]] == ["rnn"]
    assert statuses() == ["FINISHED", "KILLED"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --models lstm,gur", "Did you mean gru"),
        ("compare --steps 0", "--steps must be"),
        ("compare --learning-rate nan", "--learning-rate must be"),
        ("compare --seeds many", "whole number"),
        ("compare --units 8 --parameters 900", "one of them"),
        ("compare missing.txt", "missing.txt"),
        ("compare words.txt --models lstm,bi-lstm", "would read the answer"),
        ("compare words.txt --models lstm,nowhere:Cell", "can't be imported"),
        ("compare words.txt --length 90000", "smaller --length"),
        ("compare words.txt --parameters 5", "Raise the number"),
        ("compare levels.csv", "--target: level"),
        ("train words.txt --output words.txt", "must be a .keras file"),
        ("predict words.txt --text a", "not a .keras file"),
        ("horizon mnist", "invalid choice"),
        ("ui", "no runs"),
    ],
)
def test_bad_arguments_get_one_line_before_any_training(arguments, message, command, workdir):
    samples.text(workdir), samples.series(workdir)
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (workdir / "mlruns").exists()


def test_train_then_predict_and_reach_in_a_fresh_process_with_an_own_cell(command, workdir):
    (workdir / "my_cells.py").write_text(OWN_CELL)
    options = [
        "--model",
        "bi-my_cells:Minimal",
        "--steps",
        150,
        "--units",
        16,
        "--learning-rate",
        0.02,
    ]
    done = shell("train", path := samples.tagging(workdir), *options, "--json")
    assert json.loads(done.stdout)["runs"][0]["engine"] == "fused"
    saved = (workdir / "model.keras").read_bytes()
    assert (
        "--overwrite" in command("train", path)[2]
        and (workdir / "model.keras").read_bytes() == saved
    )
    assert "--cell my_cells:Minimal" in command("predict", "model.keras", "--text", "in Paris")[2]
    own = ["--cell", "my_cells:Minimal"]
    assert (
        shell("predict", "model.keras", "--text", "so in Paris", *own).stdout
        == "so\tO\nin\tO\nParis\tB-LOC\n\n"
    )
    assert (
        json.loads(shell("reach", "model.keras", path, *own, "--json").stdout)["reach"]["steps"]
        >= 1
    )


@pytest.mark.parametrize(
    ("kind", "options", "answers"),
    [
        ("text", [], 1),
        ("classification", [], 400),
        ("series", ["--target", "LEVEL"], 1),
        ("pairs", [], None),
        ("audio", [], 60),
    ],
)
def test_predict_reads_the_kind_of_file_that_was_trained_on(
    kind, options, answers, command, workdir
):
    path = getattr(samples, kind)(workdir)
    assert command("train", path, "--steps", 2, "--units", 4, *options)[0] == 0
    document = json.loads(command("predict", "model.keras", path, "--json")[1])
    assert document["kind"] == kind
    assert len(document["predictions"]) == (answers or len(path.read_text().splitlines()))


def test_reach_of_any_saved_model_in_safe_mode(command, workdir):
    keras.Sequential([keras.Input((None, 1)), sum_rnn(0.5, keras.layers)]).save("stock.keras")
    np.save("x.npy", np.ones((3, 40, 1)))
    status, out, _ = command("reach", "stock.keras", "x.npy", "--figure", "reach.png")
    assert status == 0 and "within 6 steps" in out and (workdir / "reach.png").exists()

    keras.Sequential([keras.Input((None, 1)), keras.layers.Lambda(lambda x: x)]).save(
        "unsafe.keras"
    )
    status, _, err = command("reach", "unsafe.keras", "x.npy")
    assert status == 2 and "safe mode" in err


def test_horizon_as_json(command):
    status, out, _ = command(
        "horizon", "adding", "--models", "rnn", "--steps", 2, "--max-length", 11, "--json"
    )
    assert status == 0
    assert json.loads(out)["models"]["rnn"].items() >= {"solved": None, "failed": 10}.items()


def test_listings_keep_users_text_as_text(command, workdir):
    assert "lstm-chrono" in command("models")[1] and "temporal-order" in command("tasks")[1]
    (workdir / "t.csv").write_text(
        "[/bold]:smile:,b\n" + "".join(f"{n % 3}.5,{n % 7}.25\n" for n in range(9))
    )
    assert "[/bold]:smile:" in command("inspect", "t.csv")[1]
    assert (
        json.loads(command("inspect", "t.csv", "--json")[1])["columns"]["[/bold]:smile:"]["mean"]
        == 1.5
    )


def test_predict_reads_numbers_as_training_did(command, workdir):
    rows = "".join(f'"{n % 5 + 1},{n % 7}00"\n' for n in range(300))
    (workdir / "v.csv").write_text("v\n" + rows)
    options = [
        "--kind",
        "series",
        "--target",
        "v",
        "--decimal",
        "comma",
        "--steps",
        2,
        "--units",
        4,
    ]
    assert command("train", "v.csv", *options)[0] == 0
    assert 0 < float(command("predict", "model.keras", "v.csv")[1]) < 12


def test_our_own_mistake_is_not_called_bad_input(command, monkeypatch):
    monkeypatch.setattr("keras_gates.cli.listing.models", lambda _: int("ours"))
    status, _, err = command("models")
    assert status == 70 and "Traceback" in err and "this is a bug" in err


@pytest.mark.parametrize(
    ("address", "flags", "message"),
    [
        ("nowhere://me:hunter2@place", [], "nowhere://place can't be opened"),
        ("sqlite:///cut.db", [], "not a SQLite database"),
        ("sqlite:///words.txt", [], "not a SQLite database"),
        ("", ["--experiment", "x" * 600], "exceeds the maximum length"),
        ("", ["--checkpoints", "words.txt"], "Not a directory"),
    ],
)
def test_what_libraries_refuse_gets_one_line(
    address, flags, message, command, workdir, monkeypatch
):
    samples.text(workdir)
    (workdir / "cut.db").write_bytes(b"SQLite format 3\0" + bytes(range(256)))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    status, out, err = command("train", "adding", "--length", 11, *QUICK, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err and "hunter2" not in err


def test_json_is_all_that_standard_output_gets(workdir):
    noisy = """
        import atexit, ctypes, os, sys
        from keras_gates.cli import listing

        def inspect(arguments, inspect=listing.inspect):
            print("from Python")
            print("from a stream that was kept", file=sys.__stdout__)
            os.write(1, b"to the descriptor")
            ctypes.CDLL(None).printf(b"into C's buffer")
            atexit.register(print, "at the exit")
            inspect(arguments)

        listing.inspect = inspect
    """
    done = shell_after(noisy, "inspect", samples.text(workdir), "--json")
    assert json.loads(done.stdout)["kind"] == "text"


def test_a_fatal_native_message_is_kept_and_pointed_to(workdir):
    fatal = """
        import os, resource
        from keras_gates.cli import listing

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        listing.models = lambda _: (os.write(2, b"noise\\nLLVM ERROR: no way\\n"), os.abort())
    """
    environment = os.environ | {"TMPDIR": str(workdir)}
    assert shell_after("", "models", env=environment).stderr == "" and not any(workdir.iterdir())
    done = shell_after(fatal, "models", env=environment)
    (line,), (log,) = done.stderr.splitlines(), workdir.iterdir()
    assert "LLVM ERROR: no way" in line and str(log) in line
    assert log.read_text().startswith("noise\nLLVM ERROR: no way\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize(
    "flags", ["--length 11 --units 8192", "--length 100 --units 256 --batch-size 65536"]
)
def test_running_out_of_memory_gets_one_line(flags, workdir):
    capped = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))"
    done = shell_after(capped, "train", "adding", "--steps", 1, *flags.split())
    lines = [line for line in done.stderr.splitlines() if not line.startswith("adding: ")]
    assert done.returncode == 2 and len(lines) == 1 and "not enough memory" in lines[0]


@pytest.mark.parametrize(
    ("task", "gibibytes"), [("wide.txt", 1.5), ("adding --length 100000 --batch-size 2", 2.2)]
)
def test_memory_follows_neither_the_vocabulary_nor_the_length(task, gibibytes, workdir):
    characters = np.random.default_rng(0).integers(0x4E00, 0x4E00 + 6000, 100_000)
    (workdir / "wide.txt").write_text("".join(map(chr, characters)), encoding="utf-8")
    # Unlike `ru_maxrss`, this peak doesn't start from the parent process's.
    reporting = """
        import atexit, pathlib
        status, copy = pathlib.Path("/proc/self/status"), pathlib.Path("status")
        atexit.register(lambda: copy.write_text(status.read_text()))
    """
    done = shell_after(reporting, "train", *task.split(), "--units", 4, "--steps", 1)
    assert done.returncode == 0 and "could not record" not in done.stderr
    kibibytes = (workdir / "status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(kibibytes) < gibibytes * 2**20
