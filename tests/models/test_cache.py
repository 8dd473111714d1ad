import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from promptopt.models.cache import FILE_NAME, CachedLM, ScoreStore
from promptopt.models.interface import Segment

MB = 2**20


class Counting:
    kind = "masked"
    fill = generate = whole_words = None

    def __init__(self, value=0.5):
        self.asked, self.value = 0, value

    def score(self, inputs, words, precision):
        self.asked += len(inputs)
        return np.array([[self.value + len(each[0].text)] * len(words) for each in inputs], np.float32)


def ask(folder, lm, texts=("a", "bb"), role="text", words=("x",), precision="fp32", identity="model@1"):
    with closing(ScoreStore(folder, MB)) as store:
        return CachedLM(lm, store, identity).score([(Segment(role, text),) for text in texts], words, precision)


def test_only_what_is_missing_is_scored(tmp_path):
    lm = Counting()
    ask(tmp_path, lm)
    assert ask(tmp_path, lm, ["ccc", "bb", "a"]).tolist() == [[3.5], [2.5], [1.5]]
    assert lm.asked == 3


@pytest.mark.parametrize(
    "change",
    [{"identity": "model@2"}, {"precision": "bf16"}, {"words": ("y",)}, {"role": "template"}, {"texts": ("a ", "Bb")}],
)
def test_any_difference_is_a_miss(tmp_path, change):
    lm = Counting()
    ask(tmp_path, lm)
    ask(tmp_path, lm, **change)
    assert lm.asked == 4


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
    with closing(ScoreStore(tmp_path, 100_000)) as store:
        for batch in range(60):
            store.put({f"{batch}-{i}".encode(): np.ones(8) for i in range(100)})
            assert store.path.stat().st_size <= 100_000
        assert list(store.get([b"0-0", b"59-99"])) == [b"59-99"]


WRITER = """
import sys, numpy as np
from pathlib import Path
from promptopt.models.cache import ScoreStore
store = ScoreStore(Path(sys.argv[1]), 2**24)
for i in range(40):
    store.put({f"{who}-{i}".encode(): np.array([i]) for who in (sys.argv[2], "all")})
    assert store.get([f"all-{i}".encode()])[f"all-{i}".encode()] == i
"""


def test_concurrent_runs_share_it(tmp_path):
    names = "abcd"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, n], stderr=subprocess.PIPE) for n in names]
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 4
    with closing(ScoreStore(tmp_path, 16 * MB)) as store:
        assert len(store.get([f"{name}-{i}".encode() for name in names for i in range(40)])) == 160
