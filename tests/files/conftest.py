import pytest

from keras_gates.tasks.files import ReadOptions, read


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def corpus(write):
    """Reads `content` as a file, with options as keywords."""

    def corpus(content, name="data.csv", **options):
        return read([write(name, content)], ReadOptions(**options))

    return corpus


@pytest.fixture
def records(corpus):
    return lambda *args, **options: corpus(*args, **options).splits["all"]
