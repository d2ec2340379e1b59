"""The tasks that are known by name."""

SYNTHETIC_LENGTH, LONGEST = 100, 100_000

TASKS = {
    "adding": "the sum of two marked values, far apart (any --length)",
    "copy": "recall 10 symbols after a wait (any --length)",
    "temporal-order": "which two symbols came, in which order (any --length)",
    "tiny_shakespeare": "character language model",
    "mnist": "digits, read pixel by pixel",
    "mnist-permuted": "the same, with the pixels in a fixed random order",
    "imdb_reviews": "sentiment of film reviews",
    "universal_dependencies/CONFIG": "parts of speech, as in universal_dependencies/en_atis",
    "NAME --input F --target F": "any other set of the TensorFlow Datasets catalog",
    "FILE..., FOLDER": "your text, CoNLL, CSV, TSV, pairs or WAV clips; see `inspect`",
}
