"""Small files of every kind, each with a rule that a model can learn in a few steps."""

import wave

import numpy as np


def _rng():
    return np.random.default_rng(0)


def text(folder):
    words = _rng().choice(["gate", "forget", "memory", "über", "$x$"], 1500)
    (path := folder / "words.txt").write_text(" ".join(words), encoding="utf-8")
    return path


def tagging(folder):
    """A name is a place after "in", and otherwise a person."""
    rng, lines = _rng(), []
    for _ in range(300):
        filler = rng.choice(["we", "saw", "then", "so", "it"], rng.integers(1, 6))
        word, name = rng.choice(["in", "met"]), rng.choice(["Paris", "Jordan", "Sydney"])
        lines += [f"{w}\tO" for w in (*filler, word)] + [
            f"{name}\tB-{'LOC' if word == 'in' else 'PER'}",
            "",
        ]
    (path := folder / "names.conll").write_text("\n".join(lines))
    return path


def classification(folder):
    rng, rows = _rng(), ["text,label"]
    for n in range(400):
        label = ["good", "bad", "bad", "NA"][n % 4]
        filler = " ".join(
            rng.choice(["the", "film", "was", "quite", "so", "very"], rng.integers(3, 9))
        )
        rows.append(
            f"{filler} { {'good': 'lovely', 'bad': 'awful', 'NA': 'unseen'}[label] },{label}"
        )
    (path := folder / "reviews.csv").write_text("\n".join(rows))
    return path


def series(folder):
    days = np.datetime64("2020-01-01") + np.arange(600)
    level = 1e6 + 100 * np.sin(np.arange(600) / 2) + _rng().normal(size=600)
    rows = [
        f"{d},{'' if n % 50 == 7 else v},{'ab'[n % 2]}"
        for n, (d, v) in enumerate(zip(days, level, strict=True))
    ]
    (path := folder / "levels.csv").write_text("\n".join(["date,level,shift", *rows]))
    return path


def pairs(folder):
    """Each letter is pronounced as its capital."""
    rng = _rng()
    words = sorted({"".join(rng.choice(list("abcdef"), rng.integers(2, 5))) for _ in range(900)})
    (path := folder / "words.dict").write_text(
        "\n".join(f"{w} {' '.join(w.upper())}" for w in words)
    )
    return path


def audio(folder):
    rng, path = _rng(), folder / "clips"
    path.mkdir()
    for n in range(60):
        label, pitch = [("low", 300), ("high", 2000)][n % 2]
        tone = np.sin(
            np.arange(rng.integers(800, 1600)) * 2 * np.pi * pitch * rng.uniform(0.9, 1.1) / 8000
        )
        with wave.open(str(path / f"{label}_{n}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((tone * 9000).astype("<i2").tobytes())
    return path
