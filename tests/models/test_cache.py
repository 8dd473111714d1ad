import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from promptopt.models.model import Segment
from promptopt.models.store import FILE_NAME, Store
from tests.models.opened import on_disk, opened


class Counting:
    def __init__(self, value=0.5):
        self.asked = 0
        self.value = value

    def __call__(self, texts):
        self.asked += len(texts)
        return np.array([[self.value + len(text)] for text in texts], np.float32)


def ask(folder, lm, texts=("a", "bb"), **options):
    with closing(on_disk(folder, **options)) as store:
        return store.features("model@1", "length", texts, lm)


def test_only_what_is_missing_is_scored(tmp_path):
    lm = Counting()
    ask(tmp_path, lm)
    assert ask(tmp_path, lm, ["ccc", "bb", "a"]).tolist() == [[3.5], [2.5], [1.5]]
    assert lm.asked == 3


def test_any_difference_is_a_miss(tiny, monkeypatch):
    asked = []

    def score(family="roberta", max_length=80, role="text", text="a", words=(" the",), precision="fp32"):
        lm = opened(tiny(family), on_disk(), max_length=max_length)
        monkeypatch.setattr(lm.loaded, "score", lambda *_: asked.append(1) or np.ones((1, 1)))
        lm.score([(Segment(role, text), Segment("answer"))], words, precision)
        return len(asked)

    changes = {
        "family": "bert",
        "max_length": 70,
        "role": "template",
        "text": "a ",
        "words": [" a"],
        "precision": "bf16",
    }
    assert [score(), score()] == [1, 1]
    assert [score(**{name: value}) for name, value in changes.items()] == [2, 3, 4, 5, 6, 7]


def test_a_store_that_only_reads_adds_nothing_and_an_unused_one_makes_no_file(tmp_path):
    on_disk(tmp_path).close()
    assert not (tmp_path / FILE_NAME).exists()
    lm = Counting()
    ask(tmp_path, lm, ["a"])
    for _ in range(2):
        assert ask(tmp_path, lm, writes=False).tolist() == [[1.5], [2.5]]
    assert lm.asked == 3


def test_memory_is_kept_for_the_same_rows_and_up_to_a_limit():
    lm = Counting()
    store = Store(None, most=2)
    for rows, texts, asked in [(1, "aab", 2), (1, "ab", 2), (2, "ab", 4), (2, "abc", 5), (2, "a", 6)]:
        store.keep_for(rows)
        store.features("model@1", "length", list(texts), lm)
        assert lm.asked == asked


def test_nan_is_never_kept(tmp_path):
    ask(tmp_path, Counting(np.nan))
    assert ask(tmp_path, Counting()).tolist() == [[1.5], [2.5]]


def flip_a_score(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE scores SET value = x'00000000'")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("not a database " * 99),
        lambda p: p.write_bytes(p.read_bytes()[:5000]),
        flip_a_score,
    ],
)
def test_a_damaged_cache_is_set_aside(tmp_path, caplog, damage):
    ask(tmp_path, Counting())
    damage(tmp_path / FILE_NAME)
    lm = Counting()
    assert ask(tmp_path, lm).tolist() == ask(tmp_path, lm).tolist() == [[1.5], [2.5]]
    assert lm.asked == 2
    assert "set aside" in caplog.text and len(list(tmp_path.glob("*.damaged"))) == 1


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert ask(tmp_path / "file" / "cache", Counting()).tolist() == [[1.5], [2.5]]
    assert caplog.text.count("Going on without it") == 1


def test_the_size_is_bounded_and_the_oldest_go(tmp_path):
    lm = Counting()
    with closing(on_disk(tmp_path, 0.1)) as store:
        for batch in range(60):
            store.vectors("length", [f"{batch}-{i}" for i in range(100)], lm)
            assert store.path.stat().st_size <= 0.1 * 2**20
        assert np.ravel(store.vectors("length", ["0-0", "59-99"], Counting(100))).tolist() == [103, 5.5]


WRITER = """
import sys, numpy as np
from promptopt.models.store import Store
from promptopt.settings import CacheSettings
store = Store(CacheSettings(enabled=True, dir=sys.argv[1], max_mb=16))
for i in range(40):
    store.vectors("number", [f"{who}-{i}" for who in (sys.argv[2], "all")], lambda some: np.full((len(some), 1), i))
    assert store.vectors("number", [f"all-{i}"], None) == [i]
"""


def test_concurrent_runs_share_it(tmp_path):
    names = "abcd"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, n], stderr=subprocess.PIPE) for n in names]
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 4
    with closing(on_disk(tmp_path, 16)) as store:
        found = store.vectors("number", [f"{name}-{i}" for name in names for i in range(40)], None)
    assert np.ravel(found).tolist() == [*range(40)] * 4
