import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keras_gates.tasks.files import KINDS, FileError, ReadOptions, Text, read, source, summarise


@pytest.mark.parametrize(
    "text",
    [
        "Well, I came.\nThen, I saw.\nAt last, I won.\n",
        "Roses are red,\nviolets are blue,\nsugar is sweet,\n",
        "\tIt was dark.\n\tIt was cold; it was late.\n",
        "ROMEO:\nHe jests.\n\nJULIET:\nAy me!\n",
        "so much\ndepends upon\n\nred wheel\nbarrow glazed\n",
        "One line, with 1,000 reasons.",
        "anna\nbob\ncarla\n",
    ],
)
def test_prose_stays_text(records, text):
    assert records("\ufeff" + text.replace("\n", "\r\n"), "a.txt") == Text(text)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("a b", {"train": "a", "test": "b"}),
        ("a b c", {"train": "a", "validation": "b", "test": "c"}),
        ("x.test myDev 17train", {"train": "17train", "validation": "myDev", "test": "x.test"}),
        ("val latest", {"train": "latest", "validation": "val"}),
        ("test dev", {"train": "dev", "test": "test"}),
    ],
)
def test_splits_go_by_name_then_by_order(write, names, splits):
    corpus = read([write(f"{name}.txt", name) for name in names.split()])
    assert [(split, text.text) for split, text in corpus.splits.items()] == list(splits.items())


def table(header, row):
    return header + "\n" + "".join(row(n) + "\n" for n in range(1, 29))


@pytest.mark.parametrize(
    ("header", "row", "kind"),
    [
        ("date,text,stars", lambda n: f"2024-01-{n:02},review no {n},{n % 3}", "classification"),
        ("date,y,sale,remark", lambda n: f"2024-01-{n:02},{n * n},{n % 2},note {n}", "series"),
        ("sky,temp", lambda n: f"{'ab'[n % 2]},{n}.5", "series"),
        ("surname,origin", lambda n: f"name{n},{'ab'[n % 2]}", "classification"),
        ("english,german", lambda n: f"row {n},Zeile {n}", "pairs"),
    ],
)
def test_the_columns_tell_a_tables_kind(corpus, header, row, kind):
    assert corpus(table(header, row)).kind == kind


def test_an_unclear_kind_needs_a_flag(records):
    sums = table("source,target", lambda n: f"{n}+{n},{2 * n}")
    with pytest.raises(FileError, match="--kind pairs"):
        records(sums)
    assert records(sums, kind="pairs").targets[-1] == ["5", "6"]
    with pytest.raises(FileError, match="'score' holds measurements"):
        records(table("text,score", lambda n: f"review no {n},0.{n}1"))


def test_a_folder_of_splits(write, tmp_path):
    for name in ["train.txt", "valid.txt", "README.md", "extra.txt"]:
        write(name, name)
    corpus = read([tmp_path])
    assert corpus.splits == {"train": Text("train.txt"), "validation": Text("valid.txt")}
    assert "left out extra.txt" in corpus.notes[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.txt a.txt", "given twice"),
        ("train1.txt train2.txt", "both named as train"),
        ("a b c d", "Received 4"),
        ("a.xlsx", "Save it as CSV"),
    ],
)
def test_wrong_paths_are_explained(write, names, message):
    with pytest.raises(FileError, match=message):
        read([write(name, "words") for name in names.split()])


def test_missing_and_oversized_files(tmp_path):
    path = tmp_path / "big.txt"
    with pytest.raises(FileError, match="no such file"):
        read([path])
    with path.open("wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(FileError, match="the limit is 256 MB"):
        read([path])


def test_options_check_their_choices():
    with pytest.raises(FileError, match="--date-order must be one of day-first, month-first"):
        ReadOptions(date_order="dmy")


def test_reading_loads_no_heavy_library(write):
    script = (
        "import sys; from keras_gates.tasks.files import read; read(sys.argv[1:]);"
        "print({'tensorflow', 'keras', 'mlflow', 'pandas', 'scipy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write("a.csv", "date,y\n2024-01-01,1\n")]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "set()\n"


CELLS = ["", "1", "2.5", "1,5", "NA", "a b", "O", "#", '"', "2024-01-01", "1/2/24", "12:30", "2020"]
CELLS += ["date", "text", "label", "year", "month", "hour", "id", "source", "target", "Total"]


@settings(
    derandomize=True,
    max_examples=500,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    cells=st.lists(st.sampled_from(CELLS), max_size=20),
    width=st.integers(1, 4),
    separator=st.sampled_from(",;\t "),
    name=st.sampled_from(["a.csv", "a.txt", "a.conll", "a.dict"]),
    kind=st.none() | st.sampled_from(KINDS),
)
def test_any_file_is_read_or_explained_in_a_line(corpus, cells, width, separator, name, kind):
    content = "\n".join(separator.join(cells[n : n + width]) for n in range(0, len(cells), width))
    try:
        assert summarise(corpus(content, name, kind=kind))["records"] > 0
    except FileError as error:
        assert name in str(error) and "\n" not in str(error)
