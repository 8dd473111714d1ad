import json
import re
from pathlib import Path

import pytest

from promptopt.pretrained import Pretrained
from tests.endpoint.servers import MadeUp, Proxy


def requests_in(text):
    return int(re.search(r"about ([\d,]+) requests and", text)[1].replace(",", ""))


def test_a_dry_run_loads_and_writes_nothing(cli, quick, monkeypatch):
    monkeypatch.delattr(Pretrained, "load")
    out = cli("train", *quick, "--dry-run", "run.dir=run").out
    # The budget, the learned and the empty prompt on all 60 rows, and four runners-up on the 12 of dev.
    assert "30 train, 12 dev, 18 test" in out and requests_in(out) == 1500 + 2 * 60 + 4 * 12
    swept = cli("train", "-m", *quick, "budget.queries=100,200", "--dry-run").out
    assert [requests_in(job) for job in swept.split("\nJob ")[1:]] == [268, 368]
    assert re.search(r"takes roughly \d+ minutes? here.* about 0.9 GB", out)
    limited = cli("train", *quick, "budget.queries=null", "budget.minutes=1", "--dry-run").out
    assert "Only time" in limited and "budget.minutes=1 will cut the run short" in limited
    assert not list(Path().iterdir())


def test_an_endpoint_run_is_estimated_before_it_starts(cli, quick):
    with Proxy(MadeUp()) as server:
        remote = [*quick, f"task_lm.url={server.url}", "task_lm.name=made-up", "budget.queries=300", "search.prompts=2"]
        remote.append("prompt.style=words")
        planned = requests_in(cli("train", *remote, "--dry-run").out)
        assert not server.arrivals
        assert requests_in(cli("train", *remote).err) == planned
        assert len(server.answered) == pytest.approx(planned, rel=0.35)


@pytest.mark.parametrize(("family", "space"), [("chat", "true"), ("gpt2", "false"), ("gpt2", "true")])
def test_automatic_words_are_spaced_as_the_answer_is(cli, quick, tiny, family, space):
    more = [f"task_lm.name={tiny(family)}", "task.words=auto", f"task.word_space={space}", "budget.steps=1"]
    cli("train", *quick, *more, "search.propose=false", "run.dir=run")
    words = json.loads(Path("run/prompt.json").read_text())["words"]
    assert {word[0] == " " for own in words.values() for word in own} == {(family, space) == ("gpt2", "true")}
