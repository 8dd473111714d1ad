"""A cache and a journal from the first release still answer."""

import shutil
from contextlib import closing
from pathlib import Path

from promptopt.models.endpoint.replies import Journal
from promptopt.models.model import Segment
from tests.models.opened import on_disk

RELEASE = Path(__file__).parents[1] / "formats" / "185ff66"


def test_a_journal_answers():
    assert Journal(RELEASE / "replies.jsonl").entries["key"] == ([-1, -2], 9)


def test_a_cache_answers():
    question = (Segment("text", "Fine."), Segment("prompt", " So"), Segment("answer"))
    with closing(on_disk(shutil.copytree(RELEASE / "cache", "cache"))) as store:
        assert store.vectors(["model@1", "fp32", [" great"]], [question], None) == [0.25]
