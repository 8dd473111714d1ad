import json
from contextlib import closing
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

import promptopt
from promptopt.config.compose import compose
from promptopt.models.endpoint.client import Client, retry_after
from promptopt.models.endpoint.replies import Entry, Journal, scores_from_log_probs, scores_from_text
from promptopt.models.model import Segment
from promptopt.runs.folder import RunFolder
from tests.endpoint.servers import MadeUp, Pauses, Proxy, free_port
from tests.models.opened import opened

KEY = "sk-made-up-0123456789"


def outcome(name):
    return RunFolder(Path(name)).result().model_dump(exclude={"seconds", "waited_seconds"})


def scored(cli, remote, *more):
    return cli("eval", *remote, "--prompt", "It was", "--json", *more)


@pytest.mark.parametrize(
    ("model", "route", "mode"),
    [
        (MadeUp(), "chat", "top 20 log-probabilities"),
        (MadeUp(logprobs=["completions"], longest=5), "completions", "top 5 log-probabilities"),
        (MadeUp(logprobs=[]), "chat", "generated text"),
        (MadeUp(routes=["completions"], longest=0), "completions", "generated text"),
    ],
)
def test_the_probe_says_which_mode_is_in_use(cli, remote, server, model, route, mode):
    server.upstream = model
    finished = scored(cli, remote)
    assert f"Using the {route} route" in finished.err and mode in finished.err and "no label" not in finished.err
    server.upstream = MadeUp()
    assert finished.out == scored(cli, remote).out


def test_a_run_with_automatic_words_can_be_tried_on_an_endpoint(cli, quick, server):
    cli("train", *quick, "task.words=auto", "budget.queries=300", "data.max_test=4", "run.dir=run")
    lines = cli("eval", "run", f"task_lm.url={server.url}", "task_lm.name=made-up", "--json").out.splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == [RunFolder(Path("run")).result().prompt, ""]


def test_a_run_counts_tokens_and_keeps_the_key_to_itself(cli, remote, server, monkeypatch):
    monkeypatch.setenv("PROMPTOPT_API_KEY", KEY)
    server.fault = lambda number: 500 if number == 20 else None
    finished = cli(
        "train", *remote, "run.dir=run", "budget.queries=null", "budget.tokens=2000", "task_lm.concurrency=3"
    )
    result = outcome("run")
    assert result["stop_reason"] == "tokens" and 1200 < result["tokens"] <= 2000
    assert server.keys == {f"Bearer {KEY}"} and server.most_busy <= 3
    assert len(set(server.answered)) == len(server.answered)
    assert server.tokens - result["tokens"] - result["evaluation_tokens"] == 6  # the probe's
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert "Injected" in finished.err and KEY not in finished.err + finished.out and KEY.encode() not in stored
    predictions = RunFolder(Path("run")).predictions()
    with Proxy(MadeUp()) as moved:
        found = promptopt.load("run/prompt.json", url=moved.url).predict([each.fields["text"] for each in predictions])
    assert found == [each.prediction for each in predictions] and moved.answered


def test_faults_change_no_score(cli, remote, server):
    clean, start = scored(cli, remote).out, len(server.arrivals)
    faults = dict(enumerate([429, None, None, 500, "cut", "half", 503, "stall"], start))
    server.fault = faults.get
    assert scored(cli, remote, "task_lm.timeout=1").out == clean
    assert len(server.arrivals) >= 2 * start + 6


def test_retry_after_is_honoured(server, monkeypatch):
    server.fault, server.retry_after, pauses = {0: 429}.get, "30", Pauses()
    settings = compose({"task_lm.url": server.url, "task_lm.name": "made-up"}).task_lm
    monkeypatch.setattr("promptopt.models.endpoint.client.time", SimpleNamespace(monotonic=lambda: 0, time=lambda: 0))
    assert Client(settings).send({"model": "made-up", "prompt": "Hm"}, pauses).text and pauses.seconds == [0, 30]
    assert retry_after({"retry-after": formatdate(10, usegmt=True)}) == 10
    assert retry_after({"retry-after": "soon"}) == 0


def test_after_an_outage_resume_pays_for_nothing_twice(cli, remote, server):
    cli("train", *remote, "run.dir=whole")
    paid = sorted(server.answered)
    server.answered.clear()
    command = ["train", *remote, "run.dir=broken", "task_lm.retries=1"]
    for answers in (10, 50, 90, 110):
        server.fault = lambda number, answers=answers: 503 if len(server.answered) >= answers else None
        err = cli(*command, code=1).err
        assert "keeps failing" in err and "promptopt resume broken" in err
        command = ["resume", "broken"]
    server.fault = {}.get
    cli(*command)
    assert sorted(server.answered) == paid and outcome("broken") == outcome("whole")


def test_replies_that_were_paid_for_outlive_a_refusal_before_the_first_step(cli, remote, server):
    server.fault = lambda number: 402 if number > 10 else None
    assert "credit" in cli("train", *remote, "budget.queries=800", "budget.steps=1", "run.dir=run", code=2).err
    assert not Path("run/checkpoints").exists()
    server.fault = {}.get
    cli("resume", "run", "task_lm.max_length=64")
    assert len(set(server.answered)) == len(server.answered)


def test_a_broken_chat_route_gives_way_and_a_space_before_a_reply_is_no_matter(cli, remote, server):
    clean, working = scored(cli, remote).out, MadeUp()
    server.upstream = lambda path, body: (500, {}) if "chat" in path else working(path, body)
    assert "Using the completions route" in scored(cli, remote).err
    server.upstream = MadeUp(words=(" terrible", " great"))
    assert scored(cli, remote).out == clean


def test_openais_key_is_not_for_other_hosts(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    # Making a client connects to nothing.
    settings = compose({"task_lm.url": "https://models.invalid/v1", "task_lm.name": "any"}).task_lm
    assert Client(settings)._client.api_key == "none"


def test_a_bad_key_or_model_fails_at_once(cli, remote, server, monkeypatch):
    assert "The model other does not exist" in cli("train", *remote, "task_lm.name=other", code=2).err
    assert len(server.arrivals) == 2
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.fault = lambda number: 401
    err = cli("train", *remote, code=2).err
    assert "refused the key" in err and KEY not in err and len(server.arrivals) == 3 and not Path("runs").exists()


def test_replies_without_label_words_are_never_silent(cli, remote, server):
    server.upstream = MadeUp(words=("maybe", "perhaps"))
    assert "For 6 of 6 inputs" in scored(cli, remote).err
    cli("train", *remote, "run.dir=run")
    assert any("named no label" in warning for warning in outcome("run")["warnings"])


def test_generation(cli, remote, server):
    generating = [each for each in remote if not each.startswith("task.")]
    cli("train", *generating, "task=generate", "task.top_k=5", "task.samples=2", "budget.queries=40", "run.dir=run")
    assert {each.prediction for each in RunFolder(Path("run")).predictions()} == {"I say terrible.", "I say great."}
    assert all("logprobs" not in json.loads(each) for each in server.answered)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["task_lm.url="], "needs task_lm.url"),
        (["task_lm.name="], "needs task_lm.name"),
        ([f"task_lm.url=http://me:{KEY}@127.0.0.1:1/v1"], "no password"),
        (["task_lm.url=http://127.0.0.1:{free}/v1"], "Check that it is running"),
        (["task.words=auto"], "whole vocabulary"),
        (["task.words=[so bad,So_bad]", "task_lm.logprobs=0"], "the same label word"),
    ],
)
def test_mistakes(cli, remote, more, message):
    err = cli("train", *remote, *(each.format(free=free_port()) for each in more), code=2).err
    assert message in err and KEY not in err


def test_there_is_no_default_url(cli, monkeypatch, server):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert "needs task_lm.url" in cli("train", "task_lm=endpoint", "task_lm.name=made-up", code=2).err


def test_label_words_outside_the_list():
    top = {" great": -1.0, " ter": -2.0, " t": -0.5, " so": -5.0}
    assert scores_from_log_probs(top, [" great", " terrible", " tame"]) == [-1, -2, -6]
    assert scores_from_log_probs(top, [" terse", " terrible"]) is None


def test_label_words_in_text():
    words = ["good", "not good", "bad"]
    assert scores_from_text("It is NOT good, and not bad.", words) == [-10, 0, -10]
    assert scores_from_text("Goodness, a badge.", words) is None


def test_long_texts_lose_their_ends_and_the_prompt_stays(server):
    segments = [Segment("text", "a" * 99), Segment("text", "bb"), Segment("prompt", " So "), Segment("answer")]
    lm = opened("made-up", url=server.url, chat=False, logprobs=0, max_length=16)
    with closing(lm):
        lm.score([tuple(segments)], [" great"])
    assert [json.loads(each)["prompt"] for each in server.answered] == ["a" * 59 + "bb So"]
    assert lm.usage.cut == {hash("a" * 99)}


def test_a_journal_survives_a_cut_line():
    Journal(Path("replies")).add("one", Entry([0.5], 3))
    Path("replies").write_text(Path("replies").read_text() + '["two", [0.')
    Journal(Path("replies")).add("three", Entry(None, 4))
    assert Journal(Path("replies")).entries == {"one": ([0.5], 3), "three": (None, 4)}
