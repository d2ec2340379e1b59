"""Tasks through real TensorFlow Datasets builders."""

import dataclasses
import socket

import numpy as np
import pytest
import samples
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st

import keras_gates as kg
from keras_gates.tasks import builders, files, scores
from keras_gates.tasks.examples import Examples
from keras_gates.tasks.holdout import three_parts
from keras_gates.tasks.kinds.synthetic import SYNTHETIC
from keras_gates.tasks.preparing import prepare
from keras_gates.tasks.vocabulary import words


def test_adding_follows_its_definition():
    task = kg.load_task("adding", length=11)
    x, y = task.records["train"]
    assert (x[:, :5, 1].sum(axis=1) == 1).all() and (x[:, 5:, 1].sum(axis=1) == 1).all()
    np.testing.assert_allclose(y[:, 0], x[..., 0][x[..., 1] == 1].reshape(-1, 2).sum(axis=1))
    assert task.baseline["mse"] == pytest.approx(1 / 6, abs=0.02)
    assert not np.isin(task.records["test"][1], task.records["validation"][1]).all()
    builder = tfds.builder_from_directory(builders.KerasGatesSynthetic(task=task.codec).data_dir)
    assert builder.info.splits["train"].num_examples == len(x)
    stored = tfds.as_numpy(builder.as_dataset("test", batch_size=-1, as_supervised=True))
    np.testing.assert_equal(task.records["test"], stored)


def test_copy_follows_its_definition():
    task = kg.load_task("copy", length=30)
    x, y = task.records["test"]
    assert x.shape == (1000, 50) and (y[:, 40:] == x[:, :10]).all()
    assert (
        len(np.unique(x[:, :10])) == 8
        and len(np.unique(x[:, 10:39])) == len(np.unique(y[:, :40])) == 1
    )
    assert (x[:, 39] != x[:, 38]).all()
    assert task.baseline["loss"] == pytest.approx(10 * np.log(8) / 50)


def test_temporal_order_follows_its_definition():
    task = kg.load_task("temporal-order", length=40)
    x, y = task.records["test"]
    times = np.nonzero(x < 4)[1].reshape(-1, 2)
    assert (times[:, 0] < 4).all() and ((times[:, 1] >= 20) & (times[:, 1] < 24)).all()
    assert (
        len({(*row[row < 4], label) for row, label in zip(x, y, strict=True)}) == len(set(y)) == 4
    )
    assert task.baseline["accuracy"] == pytest.approx(0.25, abs=0.05)


def test_a_set_that_someone_else_prepared_meanwhile(tmp_path):
    options = {"task": SYNTHETIC["adding"](30_000), "data_dir": tmp_path}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builders.KerasGatesSynthetic, "_counts", lambda _: {"train": 2})
        first, second = (builders.KerasGatesSynthetic(**options) for _ in range(2))
        prepare(first)
        prepare(second)
    assert second.info.splits["train"].num_examples == 2


def test_text_is_held_out_from_its_end_and_each_character_is_scored_once(tmp_path):
    text = "abcdefg " * 250 + "z" * 20
    (tmp_path / "text.txt").write_text(text)
    task = kg.load_task(tmp_path / "text.txt", length=7)
    assert "".join(task.records[part].text for part in ("train", "validation", "test")) == text
    assert "z" not in task.codec.characters.tokens
    targets = task.examples["test"].targets
    assert (
        targets[targets != 0].tolist()
        == task.codec.characters.encode(task.records["test"].text[1:]).tolist()
    )


def test_classes_are_stratified_and_no_text_is_on_both_sides(tmp_path):
    records = kg.load_task(samples.classification(tmp_path)).records
    for part in ("validation", "test"):
        assert records[part].labels.count("bad") / len(records[part]) == pytest.approx(
            0.5, abs=0.06
        )
        assert not set(records[part].texts) & set(records["train"].texts)
    assert sum(map(len, records.values())) == 400


def test_variants_of_a_word_stay_together():
    sources = [list(f"w{n // 2}") for n in range(200)]
    parts = three_parts({"train": files.Pairs(sources, [["A"]] * 200)}, [])
    seen = [set(map(tuple, part.sources)) for part in parts.values()]
    assert sum(map(len, seen)) == len(set.union(*seen)) == 100


def test_a_series_never_sees_its_future(tmp_path):
    task = kg.load_task(samples.series(tmp_path), target="level", length=5)
    train, test = (task.records[part] for part in ("train", "test"))
    assert task.codec.scaling["level"][0] == pytest.approx(
        np.nanmean(train.columns["level"]), rel=1e-12
    )
    level = test.columns["level"]
    last = np.array([level[:t][~np.isnan(level[:t])][-1] for t in range(5, len(level))])
    assert task.baseline["mse"] == pytest.approx(np.nanmean((level[5:] - last) ** 2), rel=1e-5)
    changed = dataclasses.replace(
        test, columns={"level": np.where(np.arange(len(level)) >= 5, 0, level)}
    )
    np.testing.assert_array_equal(
        task.codec.encode(changed).take([0])[0], task.examples["test"].take([0])[0]
    )


@given(st.lists(st.integers(1, 60), min_size=1, max_size=200), st.integers(1, 9))
def test_an_epoch_holds_each_example_at_most_once_and_unchanged(lengths, size):
    examples = Examples(([np.full(n, n) for n in lengths],), np.arange(len(lengths)))
    size = min(size, len(lengths))
    batches = list(map(examples.batch_by_step(size, seed=0), range(len(lengths) // size)))
    seen = np.concatenate([y for _, y in batches])
    assert len(set(seen)) == len(seen) > len(lengths) - size
    for x, y in batches:
        assert (x != 0).sum(axis=1).tolist() == [lengths[index] for index in y]
    assert sorted(np.concatenate(list(examples.in_order_of_length()))) == list(range(len(lengths)))


def test_batches_are_bucketed_by_length():
    lengths = np.random.default_rng(0).integers(1, 100, 3200)
    batch_at = Examples(([np.ones(n) for n in lengths],), lengths).batch_by_step(32, seed=0)
    assert sum(batch_at(step)[0].size for step in range(100)) < 1.05 * lengths.sum()


def test_entity_f1_and_edit_distance():
    truth = [["B-PER", "I-PER", "O", "B-LOC", "B-LOC"], ["I-ORG", "I-ORG"]]
    guess = [["B-PER", "O", "O", "B-LOC", "B-LOC"], ["B-ORG", "E-ORG"]]
    assert scores.entity_f1(guess, truth).score == 3 / 4
    assert scores.edit_distance("kitten", "sitting") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "no_such_set"}, "neither a file"),
        ({"source": "missing.txt"}, "missing.txt"),
        ({"source": "temporal-order", "length": 5}, "at least 10"),
        ({"source": "adding", "generate": True}, "--generate doesn't apply"),
        ({"source": "adding", "length": 10**7}, "100,000"),
        ({"source": "mnist", "input": "picture"}, "image, label"),
        ({"source": "mnist", "input": "label", "target": "image"}, "can't be learned"),
    ],
)
def test_bad_tasks_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        kg.load_task(**options)


def test_a_folder_without_the_original_files_starts_no_download(tmp_path):
    with pytest.raises(ValueError, match=r"original file aclImdb.*lacks"):
        kg.load_task("imdb_reviews", from_folder=tmp_path)


def test_without_a_network_the_folder_option_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        class Unreachable(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            url_infos = {}

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict({"x": np.int64})
                )

            def _split_generators(self, manager):
                manager.download(f"http://127.0.0.1:{closed.getsockname()[1]}/data.zip")

            def _generate_examples(self):
                yield from ()

        with pytest.raises(ValueError, match=r"data\.zip.*--from-folder"):
            prepare(Unreachable())


class Reviews(tfds.core.GeneratorBasedBuilder):
    """Shaped like imdb_reviews, with further features, and a test split without labels."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "text": tfds.features.Text(),
            "reply": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=["neg", "pos"]),
            "sound": tfds.features.Audio(sample_rate=8000),
            "picture": tfds.features.Image(shape=(2, 3, 1)),
        }
        features = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(
            builder=self, features=features, supervised_keys=("text", "label")
        )

    def _split_generators(self, manager):
        return {
            split: self._generate_examples(split) for split in ("train", "test", "unsupervised")
        }

    def _generate_examples(self, split):
        for n in range(40) if split == "train" else range(40, 80):
            label = n % 2 if split == "train" else -1
            sound, picture = np.arange(300 + n) % 7, np.full((2, 3, 1), n, "uint8")
            yield (
                n,
                {
                    "text": f"{['bad', 'good'][n % 2]} {n}",
                    "reply": f"no {n}",
                    "label": label,
                    "sound": sound,
                    "picture": picture,
                },
            )


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "classification"),
        ({"input": "text", "target": "reply"}, "pairs"),
        ({"input": "sound", "target": "label"}, "audio"),
        ({"input": "picture", "target": "label"}, "pixels"),
        ({"input": "reply"}, "text"),
    ],
)
def test_any_catalog_set_by_its_features(options, kind):
    task = kg.load_task("reviews", **options)
    assert task.codec.kind == kind
    if kind == "classification":
        train = task.records["train"]
        assert {
            (text.split()[0], label) for text, label in zip(train.texts, train.labels, strict=True)
        } == {("bad", "neg"), ("good", "pos")}
        assert sum(map(len, task.records.values())) == 40


@pytest.mark.parametrize(
    ("name", "folder", "sizes"),
    [
        ("tiny_shakespeare", "tiny_shakespeare", [1_003_854, 55_770, 55_770]),
        ("universal_dependencies/en_atis", "ud_english_atis", [4274, 572, 586]),
    ],
)
def test_catalog_sets_from_their_original_files(name, folder, sizes, real_data):
    task = kg.load_task(name, from_folder=real_data / folder)
    assert [len(part) for part in task.records.values()] == sizes


def test_words_in_other_scripts():
    assert words("My card, 我的卡 मेरा naïve") == [
        "My",
        "card",
        ",",
        "我",
        "的",
        "卡",
        "मेरा",
        "naïve",
    ]


def test_linked_folders_are_read_and_copies_of_a_clip_stay_together(tmp_path):
    clips, folder = samples.audio(tmp_path), tmp_path / "linked"
    folder.mkdir()
    for name in ("a", "b"):
        (folder / name).symlink_to(clips)
    (folder / "loop").symlink_to(folder)
    records = kg.load_task(folder).records
    waves = [{wave.tobytes() for wave in part.waves} for part in records.values()]
    assert sum(map(len, records.values())) == 120 and sum(map(len, waves)) == 60


def test_a_class_of_one_record_is_trained_on():
    labels = [f"rare{n}" if n < 15 else "common" for n in range(100)]
    parts = three_parts({"train": files.Labelled(list(map(str, range(100))), labels)}, [])
    assert set(parts["train"].labels) == set(labels)


def test_labels_that_training_never_saw(tmp_path):
    train, test = samples.classification(tmp_path), tmp_path / "test.csv"
    test.write_text("text,label\nso lovely,good\nso odd,other\n")
    assert "1 test label(s), such as 'other'" in " ".join(kg.load_task([train, test]).notes)
    test.write_text("text,label\nso lovely,pos\nso odd,neg\n")
    with pytest.raises(ValueError, match="never occur in training"):
        kg.load_task([train, test])
