import codecs
import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keras_gates.tasks.files import FileError, Labelled, read, read_inputs

TEXTS = ["Hi, café people", 'say "no" twice', "None", "where is it; tell me", "see you soon", "bye"]
LABELS = ["NA", "null", "NA", "null", "NA", "null"]
ROWS = list(zip(TEXTS, LABELS, strict=True))


def saved(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


CLEAN = saved([("text", "label"), *ROWS])
FORMS = {
    "clean": CLEAN,
    "utf-8 mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16 mark": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "semicolons": saved([("TEXT ", "Label"), *ROWS], delimiter=";"),
    "tabs": saved(ROWS, delimiter="\t"),
    "all quoted": saved(ROWS, quoting=csv.QUOTE_ALL),
    "no header": saved(ROWS),
    "unusual header": saved([("request", "team"), *ROWS]),
    "label first": saved([row[::-1] for row in ROWS]),
    "titles": "Support log,\n,\n# Exported: today\n" + CLEAN,
    "group names": "Details,Values\n" + CLEAN,
    "empty rows and columns": saved([("", "text", "label", ""), (), *[("", *r, "") for r in ROWS]]),
    "more columns": saved(
        [("id", "date", "text", "label")] + [(n, "2024-01-01", *r) for n, r in enumerate(ROWS)]
    ),
    "label in capitals": CLEAN.replace("bye,null", "bye,NULL"),
}


@pytest.mark.parametrize("name", ["data.csv", "DATA.TSV"])
@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_read_as_the_clean_one(records, form, name):
    assert records(FORMS[form], name) == Labelled(TEXTS, LABELS)


@pytest.mark.parametrize(
    "texts",
    [
        ['" I love it.', "Not good.", 'He said so"', "Fine by me."],
        ['"Great" it is not.', "Not good.", "One\x85line.", "Fine by me."],
        ['"Never closed.', "Not good.", "So so.", "Fine by me."],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(records, texts):
    content = "".join(f"{text}\t{n % 2}\n" for n, text in enumerate(texts))
    assert records(content, "reviews.txt") == Labelled(texts, list("0101"))


@settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    texts=st.lists(st.text("ab é,;\"'\n#1").map("x {} y".format), min_size=4, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_survives_a_round_trip(records, texts, delimiter, quoting):
    labels = [f"c{n % 2}" for n in range(len(texts))]
    rows = [("text", "label"), *zip(texts, labels, strict=True)]
    assert records(saved(rows, delimiter=delimiter, quoting=quoting)) == Labelled(texts, labels)


def test_rows_without_a_label_are_named(corpus):
    result = corpus('text,label\n"two\nlines",1.0\nno label,\nc d,0.0\n')
    assert result.splits["all"] == Labelled(["two\nlines", "c d"], ["1", "0"])
    assert "left out 1 row(s) with no 'text' or 'label', on line(s) 4" in result.notes[-1]


def test_two_possible_labels_need_a_target(records):
    content = "text,mood,team\n" + "".join(
        f"note {n},{'ab'[n % 2]},{'xy'[n // 3]}\n" for n in range(6)
    )
    with pytest.raises(FileError, match="Pass --target: mood, team"):
        records(content)
    assert records(content, target="TEAM").labels == list("xxxyyy")
    assert records(content, target="2").labels == list("ababab")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "one, two,NA\n", r"data.csv, line 8: has 3 field"),
        (CLEAN + '"never closed,NA\nmore,NA\n', r"line 8: a quoted field is not closed"),
        (CLEAN + "a" * 140_000 + ",NA\n", r"line 8: a field is over 131,072"),
        (CLEAN.encode("cp1252"), r"line 2: is not utf-8 text.*--encoding"),
        ("text,label\n", "header but no rows"),
        ("word,tag\nin,O\nRome,B-loc\n,\nhi,O\n", "Save it as CoNLL"),
        ("\n \n", "is empty"),
    ],
    ids=["extra field", "open quote", "long field", "encoding", "no rows", "tags", "empty"],
)
def test_bad_files_are_explained(records, content, message):
    with pytest.raises(FileError, match=message):
        records(content)


def test_a_named_encoding(records):
    assert records(CLEAN.encode("cp1252"), encoding="cp1252").texts == TEXTS


def test_splits_share_the_spelling_of_labels(write):
    test = write("test.csv", "text,label\nhello there,na\n")
    assert read([test, write("train.csv", CLEAN)]).splits["test"].labels == ["NA"]


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("in.txt", "well, hello\n\nbye, then\n", []),
        ("in.csv", "text\nwell, hello\nbye, then\n", []),
        ("in.csv", 'id,text\n1,"well, hello"\n2,"bye, then"\n', []),
        ("in.tsv", "well, hello\ta\nbye, then\tb\n", ["a", "b"]),
    ],
)
def test_inputs_may_lack_labels(write, name, content, labels):
    inputs = read_inputs(write(name, content), "classification")
    assert inputs == Labelled(["well, hello", "bye, then"], labels)
