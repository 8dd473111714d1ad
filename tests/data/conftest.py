import pytest

from promptopt.data.loading import read_rows
from promptopt.settings import DataSettings, TaskSettings

CLASSIFY = {
    "name": "classify",
    "template": None,
    "manual": None,
    "labels": None,
    "words": None,
    "verbalizer": "fitted",
    "word_space": True,
    "calibrate": False,
    "folder": None,
    "hub": None,
}


@pytest.fixture(scope="session")
def load():
    """Load rows with one class each, with data settings as keywords and `task` as overrides."""

    def call(*, task=None, slots=("text",), tables=None, test_only=False, **data):
        data = {key: str(value) if hasattr(value, "parent") else value for key, value in data.items()}
        arguments = DataSettings(**data), TaskSettings(**CLASSIFY | (task or {})), slots
        return read_rows(*arguments, tables, test_only)

    return call


@pytest.fixture
def write(tmp_path):
    def call(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return call


@pytest.fixture
def read(load, write):
    """A file's (text, label) pairs in order, and the warnings that reading it gave."""

    def call(content, name="data.csv", **settings):
        loaded = load(test=write(content, name), test_only=True, **settings)
        return [(example.fields["text"], example.label) for example in loaded.splits.test], loaded.warnings

    return call
