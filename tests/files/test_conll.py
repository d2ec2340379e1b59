import pytest

from keras_gates.tasks.files import FileError, Tagged, read_inputs

COLUMNS = '#tbt\tO\nin\tO\nRome\tB-loc\n\t\n#\tO\n"\tO\n'
TAGGED = Tagged([["#tbt", "in", "Rome"], ["#", '"']], [["O", "O", "B-loc"], ["O", "O"]])
CONLLU = """\
# text = Don't go
1-2 Don't _ _ _ _ _ _ _ _
1 Do do AUX VB _ 3 aux _ _
2 n't not PART RB _ 3 advmod _ _
2.1 you you PRON PRP _ _ _ _ _
3 go go VERB VB _ 0 root _ _
""".replace(" ", "\t").replace("#\ttext\t=\tDon't\t", "# text = Don't ")


@pytest.mark.parametrize("name", ["a.conll", "a.annotated", "a.tsv"])
@pytest.mark.parametrize(
    "content",
    [
        COLUMNS,
        "\ufeff" + COLUMNS.replace("\n", " \r\n") + "\n\n",
        COLUMNS.replace("\t", " "),
        "token\ttag\n" + COLUMNS,
        "# id = 1\n" + COLUMNS,
        "-DOCSTART- -X- -X- O\n\n" + COLUMNS.replace("\t\n", "\n").replace("\t", " NN B-NP "),
    ],
)
def test_columns(records, content, name):
    assert records(content, name) == TAGGED


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
@pytest.mark.parametrize(
    ("target", "tags"), [(None, "AUX PART VERB"), ("XPOS", "VB RB VB"), ("8", "aux advmod root")]
)
def test_conllu_holds_only_words(records, name, target, tags):
    assert records(CONLLU, name, target=target) == Tagged([["Do", "n't", "go"]], [tags.split()])


def test_parts_of_speech_are_told_by_their_sentences(records):
    tagged = records("the DT\ncat NN\n\nit PRP\nran VBD\n", "a.txt")
    assert tagged.tags == [["DT", "NN"], ["PRP", "VBD"]]


def test_bad_files_are_explained(records):
    with pytest.raises(FileError, match=r"a.conll, line 2: has 1 column"):
        records(COLUMNS.replace("in\tO", "in"), "a.conll")
    with pytest.raises(FileError, match="feats holds no tags"):
        records(CONLLU, "a.conllu", target="feats")


@pytest.mark.parametrize("content", ["to Rome\nfrom Oslo now\n", "to\nRome\n\nfrom\nOslo\nnow\n"])
def test_inputs_may_lack_tags(write, content):
    inputs = read_inputs(write("in.txt", content), "tagging")
    assert inputs == Tagged([["to", "Rome"], ["from", "Oslo", "now"]], [])
