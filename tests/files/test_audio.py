import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

from keras_gates.tasks.files import FileError, ReadOptions, read, read_inputs, summarise


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)


@pytest.fixture
def clip(write):
    def clip(name, wave=None, rate=8000, subtype="PCM_16"):
        path = write(name, b"")
        soundfile.write(path, tone(rate) if wave is None else wave, rate, subtype, format="WAV")
        return path

    return clip


def test_any_format_becomes_mono_at_one_rate(clip, write, tmp_path):
    clip("set/a_1.wav", subtype="PCM_U8")
    clip("set/a_2.WAV", np.stack([1.5 * tone(8000), 0.5 * tone(8000)], axis=1), subtype="PCM_24")
    clip("set/b_1.wav", rate=44100, subtype="FLOAT")
    write("set/._a_1.wav", b"left by macOS")
    corpus = read([tmp_path])
    clips = corpus.splits["all"]
    assert (clips.rate, clips.labels) == (8000, ["a", "a", "b"])
    for wave in clips.waves:
        assert wave.dtype == np.float32
        assert_allclose(wave[10:-10], tone(8000)[10:-10], atol=0.01)
    assert summarise(corpus)["seconds"] == pytest.approx(0.3)


def test_folders_give_labels_and_splits(clip, tmp_path):
    clip("train/no/x_1.wav")
    clip("train/yes/x_2.wav")
    clip("test/yes/x_3.wav", rate=16000)
    splits = read([tmp_path]).splits
    assert [(s.labels, s.rate) for s in splits.values()] == [(["no", "yes"], 8000), (["yes"], 8000)]
    assert read([tmp_path], ReadOptions(target="name")).splits["train"].labels == ["x", "x"]


def test_bad_clips_are_named(clip, write, tmp_path):
    clip("one/a_1.wav")
    write("one/b_1.wav", b"not a clip")
    with pytest.raises(FileError, match=r"b_1.wav: cannot be read as WAV"):
        read([tmp_path / "one"])
    with pytest.raises(FileError, match=r"take.wav: has no label"):
        read([clip("two/take.wav").parent])


def test_an_input_needs_no_label(clip):
    path = clip("take.wav", rate=16000)
    clips = read_inputs(path, "audio", ReadOptions(sample_rate="8000"))
    assert (clips.labels, clips.paths, len(clips.waves[0])) == ([], [str(path)], 800)
