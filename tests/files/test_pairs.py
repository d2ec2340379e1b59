import pytest

from keras_gates.tasks.files import FileError, Pairs, ReadOptions, read, read_inputs

PAIRS = Pairs([["a", "t"], ["a", "t"], ["g", "o"]], [["AE1", "T"], ["AH0", "T"], ["G", "OW1"]])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.dict", "at AE1 T\nat(2) AH0 T # weak\ngo G OW1\n"),
        ("cmudict-0.7b", ";;; comment\nat  AE1 T\nat(1)  AH0 T\n\ngo  G OW1\n"),
        ("a.tsv", "word\tphonemes\nat\tAE1 T\nat\tAH0 T\ngo\tG OW1\n"),
        ("a.csv", "target,source,remark\nAE1 T,at,ok\nAH0 T,at,ok\nG OW1,go,ok\n"),
    ],
)
def test_pronunciations(records, name, content):
    assert records(content, name) == PAIRS


def test_sentences_split_into_words_in_every_split(write):
    train = write("train.tsv", "I ran.\tJ'ai couru.\nHe won.\tIl a gagné.\n")
    splits = read([train, write("test.tsv", "Go.\tVa.\n")]).splits
    assert splits["train"].targets == [["J'ai", "couru."], ["Il", "a", "gagné."]]
    assert splits["test"] == Pairs([["Go."]], [["Va."]], "words", "words")


def test_a_word_without_sounds_names_its_line(records):
    with pytest.raises(FileError, match="line 2: 'go' has no pronunciation"):
        records("at AE1 T\ngo\n", "a.dict")


def test_inputs_may_lack_targets(write):
    path = write("in.txt", "at\ngo\n")
    assert read_inputs(path, "pairs").sources == [["a", "t"], ["g", "o"]]
    words = read_inputs(path, "pairs", ReadOptions(source_unit="words"))
    assert (words.sources, words.targets) == ([["at"], ["go"]], [])
