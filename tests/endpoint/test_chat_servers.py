"""The chat recipe on servers that can do more or less."""

import json
import re
import zlib
from itertools import groupby
from pathlib import Path

import pytest

import promptopt
from promptopt.runs.folder import RunFolder
from promptopt.tasks.chat import ChatTask
from tests.endpoint.servers import Proxy
from tests.tiny import MARKED, write_csv

RUN = RunFolder(Path("run"))
WORDS = ["positive", "negative", " positive", " negative", " sunny", " gloomy", " table", " seven"]


def tokens(text):
    return re.findall(r" ?\w+|\S", text)


def token_id(token):
    return zlib.crc32(token.encode())


class ChatServer:
    """Its model always says `positive`, though ` sunny` and ` gloomy` show that it knows better."""

    def __init__(self, tokenizes=True, biases=True, opening="continues"):
        self.tokenizes, self.biases, self.opening = tokenizes, biases, opening

    def __call__(self, path, body):
        if path == "/tokenize":
            found = {"tokens": list(map(token_id, tokens(body["content"]))), "usage": {"total_tokens": 0}}
            return (200, found) if self.tokenizes else (404, {"error": {"message": "No such route"}})
        messages = body["messages"]
        opening = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        if opening and self.opening == "refuses":
            return 400, {"error": {"message": "Unknown field continue_final_message"}}
        text = messages[-1 - bool(opening)]["content"]
        top = {word: -3 - token_id(word + text + opening) / 2**32 for word in WORDS} | {"positive": -0.1}
        top[" sunny" if text.endswith("great") else " gloomy"] += 2
        bias = body.get("logit_bias", {}) if self.biases else {}
        said = max(top, key=lambda word: top[word] + bias.get(str(token_id(word)), 0))
        listed = {"content": [{"top_logprobs": [{"token": word, "logprob": value} for word, value in top.items()]}]}
        choice = {"message": {"content": opening * (self.opening == "echoes") + said}, "logprobs": listed}
        turns = len(messages) + (not opening or self.opening == "starts anew")
        used = 4 * turns + sum(len(tokens(each["content"])) for each in messages)
        return 200, {"choices": [choice], "usage": {"total_tokens": used}}


def trained(cli, tiny, proxy, *more):
    write_csv(Path("rows.csv"), MARKED[:40])
    write_csv(Path("test.csv"), MARKED[200:220])
    settings = ["data.train=rows.csv", "data.test=test.csv", f"task_lm.url={proxy.url}", "task_lm.name=made-up"]
    settings += [f"policy_lm.name={tiny('gpt2')}", "policy_lm.hidden=8", "prompt.shots=2", "task_lm.concurrency=1"]
    return cli("train", *settings, "search.prompts=3", "budget.steps=2", "run.dir=run", *more).out


@pytest.mark.parametrize("opening", ["continues", "echoes"])
def test_the_exported_request_gets_the_reported_labels_from_the_server(cli, tiny, monkeypatch, opening):
    monkeypatch.setattr(ChatTask, "_better", lambda task, old, new, lead=0: new)
    with Proxy(server := ChatServer(opening=opening)) as proxy:
        trained(cli, tiny, proxy)
        texts = [row.fields["text"] for row in RUN.predictions()]
        server.tokenizes = False  # The export has the ids.
        assert promptopt.load("run").predict(texts) == [row.label for row in RUN.predictions()]
        asked = [body["messages"] for body in map(json.loads, proxy.answered) if "messages" in body]
    exported = json.loads(cli("export", "run", "--format", "request").out)
    body = exported["request"]
    assert RUN.result().steps == 2 and body["messages"][-1] == {"role": "assistant", "content": RUN.result().prompt}
    for row in RUN.predictions():
        text = row.fields["text"]
        filled = [each | {"content": each["content"].replace("{text}", text)} for each in body["messages"]]
        _, reply = server("/v1/chat/completions", body | {"messages": filled})
        assert exported["labels"][reply["choices"][0]["message"]["content"]] == row.prediction == row.label
    # A step's requests about one row follow each other, for the server's prefix cache.
    rows = [each[-2]["content"] for each in asked if each[-1]["role"] == "assistant"]
    assert max(len(list(alike)) for _, alike in groupby(rows)) >= 3


@pytest.mark.parametrize(
    ("abilities", "has_bias"),
    [
        ({"opening": "refuses"}, True),
        ({"opening": "starts anew"}, True),
        ({"biases": False}, False),
        ({"tokenizes": False}, False),
    ],
)
def test_a_run_searches_only_what_the_server_can_do(cli, tiny, abilities, has_bias):
    with Proxy(ChatServer(**abilities)) as proxy:
        out = trained(cli, tiny, proxy)
    exported = json.loads(cli("export", "run", "--format", "request").out)
    assert RUN.result().steps == 0 and exported["request"]["messages"][-1]["role"] == "user"
    if has_bias:
        assert "does not continue a reply" in out and RUN.result().metrics["test"].scores["accuracy"] == 1
        assert exported["labels"]["sunny"] == "positive"
    else:
        assert "tried only examples" in out and "Kept your prompt" in out and "logit_bias" not in exported["request"]


@pytest.mark.parametrize(
    ("limit", "left_out"), [(300, "the examples"), (8000, "a bias with examples"), (40000, "the opening words")]
)
def test_the_stages_keep_to_the_budget_of_tokens(cli, tiny, limit, left_out):
    with Proxy(ChatServer()) as proxy:
        out = trained(cli, tiny, proxy, f"budget.tokens={limit}")
    result = RUN.result()
    assert result.warnings[0] == f"budget.tokens={limit} left no room for {left_out}." and "Done in" in out
    assert (limit / 5 if limit > 300 else 0) <= result.tokens <= limit
    # Only the probe of the server's route is in neither count.
    assert 0 < proxy.tokens - result.tokens - result.evaluation_tokens < 200


def test_a_busy_server_is_asked_again_for_its_tokens(cli, tiny):
    refusals = [(503, {"error": {"message": "Busy"}})] * 2

    def busy(path, body):
        return refusals.pop() if path == "/tokenize" and refusals else ChatServer()(path, body)

    with Proxy(busy) as proxy:
        trained(cli, tiny, proxy)
    assert not refusals and json.loads(cli("export", "run", "--format", "request").out)["request"]["logit_bias"]


def test_the_request_has_the_changes_that_a_reasoning_model_asked_for(cli, tiny):
    def reasoning(path, body):
        for field, refusal in (("max_tokens", "Use max_completion_tokens"), ("temperature", "No temperature")):
            if field in body:
                return 400, {"error": {"message": refusal}}
        status, reply = ChatServer(tokenizes=False)(path, body)
        if status == 200 and body["max_completion_tokens"] < 100:
            reply["choices"] = [{"message": {"content": ""}, "finish_reason": "length"}]
        return status, reply

    with Proxy(reasoning) as proxy:
        trained(cli, tiny, proxy)
    body = json.loads(cli("export", "run", "--format", "request").out)["request"]
    assert reasoning("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == "positive"


def test_a_server_without_a_chat_route_is_told_what_to_set(cli, server):
    server.upstream.routes = ["completions"]
    assert "task_lm.chat=false" in cli("train", f"task_lm.url={server.url}", "task_lm.name=made-up", code=2).err
