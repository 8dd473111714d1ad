"""Servers that behave as the providers' documents say that theirs do."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import promptopt
from promptopt.config.compose import amend, choices, compose
from promptopt.config.overrides import from_file, from_mapping
from promptopt.errors import RunError, ServerDown, UserError
from promptopt.models.endpoint import client
from promptopt.models.endpoint.replies import parse_reply, scores_from_log_probs
from promptopt.models.model import Decoding, Request, Segment
from promptopt.models.opening import open_lm, probed
from promptopt.models.store import Store
from promptopt.runs.folder import RunFolder
from tests.endpoint.servers import MadeUp, Pauses
from tests.tiny import SHORT_ROWS

KEY = "sk-made-up-0123456789abcdef"
# The other tests shorten the waits.
FIRST_WAIT = client.FIRST_WAIT
WORDS = ["terrible", "great"]
INPUTS = [(Segment("text", f"Text {number}."), Segment("answer")) for number in range(24)]
ENDPOINT = {"task_lm.url": "http://127.0.0.1:1/v1", "task_lm.name": "made-up"}
PLAIN, TEXT_ONLY = MadeUp(routes=["chat"]), MadeUp(routes=["chat"], logprobs=[])


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}


def completion(message, ending, **more):
    choice = {"finish_reason": ending, **more} | ({} if message is None else {"message": message})
    return 200, {"choices": [choice], "usage": {"total_tokens": 9}}


def asked(request):
    return request["messages"][0]["content"] if "messages" in request else request["prompt"]


@contextmanager
def connected(server, upstream, classifying=True, journal=None, **settings):
    """The task LM after its probe, and its usage."""
    server.upstream = upstream
    given = ENDPOINT | {"task_lm.url": server.url, "prompt.style": "words"}
    given |= {f"task_lm.{key}": value for key, value in settings.items()}
    lm = open_lm(probed(compose(from_mapping(given)).task_lm, classifying), "cpu", Store(None))
    lm.journal = journal
    with closing(lm):
        yield lm, lm.usage


def scores(server, upstream, inputs=INPUTS[:4], **settings):
    """The scores, and the warnings that follow them."""
    with connected(server, upstream, **settings) as (lm, usage):
        found, warnings = lm.score(inputs, WORDS, "fp32").tolist(), []
        usage.report(warnings.append)
        return found, warnings


def openai_reasoning(path, request):
    if "chat" not in path:
        return error(404, "This is a chat model and not supported in the v1/completions endpoint.")
    if "max_tokens" in request:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if request.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if "top_p" in request:
        return error(400, "Unsupported parameter: 'top_p' is not supported with this model.")
    if "logprobs" in request:
        return error(403, "You are not allowed to request logprobs from this model")
    if request["max_completion_tokens"] < 5:
        return error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    return completion({"content": ""}, "length") if request["max_completion_tokens"] < 300 else PLAIN(path, request)


def claude(path, request):
    if "temperature" in request and "top_p" in request:
        return error(400, "`temperature` and `top_p` cannot both be specified for this model.")
    return TEXT_ONLY(path, request)


def gemini(path, request):
    for name in {"seed", "logprobs"} & set(request):
        return 400, [error(400, f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')[1]]
    return completion(None, "length") if request["max_tokens"] < 300 else TEXT_ONLY(path, request)


def thinking(tags, needs=300):
    """A local server with a thinking model. Its log-probabilities are those of the thought's first token."""

    def upstream(path, request):
        status, reply = PLAIN(path, request)
        if status != 200:
            return status, reply
        done = request.get("max_completion_tokens", request.get("max_tokens")) >= needs
        answer, thought = reply["choices"][0]["message"]["content"] * done, "Is it terrible?"
        message = {"content": answer, "reasoning_content": thought}
        if tags:
            message = {"content": tags[0] + thought + f"{tags[1]}\n{answer}" * done}
        return completion(message, "stop" if done else "length", logprobs=reply["choices"][0].get("logprobs"))

    return upstream


def hiding_its_thought(path, request):
    """The content is empty until the thought has ended, and the listed tokens are the thought's."""
    status, reply = thinking(None)(path, request)
    if status == 200 and not reply["choices"][0]["message"]["content"]:
        reply["choices"][0]["message"] = {"content": ""}
    return status, reply


TAGS = [None, ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")]


@pytest.mark.parametrize("upstream", [openai_reasoning, claude, gemini, hiding_its_thought, *map(thinking, TAGS)])
def test_each_provider_gives_the_labels_that_a_plain_server_does(server, upstream):
    expected = scores(server, TEXT_ONLY)
    assert scores(server, upstream) == expected and len(set(map(tuple, expected[0]))) == 2


@pytest.mark.parametrize(
    ("upstream", "sampled", "greedy"),
    [
        (PLAIN, {"temperature", "top_p", "seed"}, {"temperature"}),
        (openai_reasoning, {"temperature", "seed"}, set()),
        (claude, {"top_p", "seed"}, {"temperature"}),
        (gemini, {"temperature", "top_p"}, {"temperature"}),
    ],
)
def test_only_refused_fields_are_left_out_and_they_are_learned_once(server, upstream, sampled, greedy):
    with connected(server, upstream, classifying=False) as (lm, _):
        for top_k, fields in [(5, sampled), (1, greedy)]:
            decoding = Decoding(top_k, "", 8, False)
            lm.generate([Request(INPUTS[0], 1, 0)], decoding)
            before = len(server.arrivals)
            assert lm.generate([Request(INPUTS[1], 1, 0)], decoding)[0][0].startswith("I say")
            assert len(server.arrivals) == before + 1
            assert set(json.loads(server.answered[-1])) & {"temperature", "top_p", "seed"} == fields


def test_a_refusal_that_only_quotes_the_request_changes_nothing(server):
    def quoting(path, request):
        return error(422, f"Too many: {request}") if request.get("top_logprobs", 0) > 20 else PLAIN(path, request)

    scores(server, quoting)
    assert all(json.loads(each)["temperature"] == 0 for each in server.answered)


def test_a_reasoning_model_works_in_every_command_with_the_users_fields(cli, remote, server):
    server.upstream = openai_reasoning
    short = ["budget.steps=1", "task_lm.extra={reasoning_effort:low}"]
    assert "reasons before it answers" in cli("train", *remote, *short, "run.dir=run").err
    for command in (["resume", "run", "budget.steps=2"], ["eval", "run"]):
        err = cli(*command).err
        assert "no label" not in err and "unanswered" not in err
    predictions = RunFolder(Path("run")).predictions()
    found = promptopt.load("run/prompt.json").predict([each.fields["text"] for each in predictions])
    assert found == [each.prediction for each in predictions] and len(set(found)) == 2
    assert all(json.loads(each)["reasoning_effort"] == "low" for each in server.answered)


def test_endless_reasoning_stops_the_probe_and_names_the_setting(server):
    with pytest.raises(UserError, match=r"task_lm\.extra\.max_tokens"):
        scores(server, thinking(None, needs=9000))
    assert scores(server, thinking(None, needs=9000), extra={"max_tokens": 9000})[1] == []


@pytest.mark.parametrize("more", [{"max_tokens": 900}, {"max_completion_tokens": 900, "max_tokens": None}])
@pytest.mark.parametrize(("upstream", "name"), [(PLAIN, "max_tokens"), (openai_reasoning, "max_completion_tokens")])
def test_the_output_limit_goes_under_the_name_that_the_server_reads(server, more, upstream, name):
    scores(server, upstream, extra=more)
    assert {json.loads(each)[name] for each in server.answered} == {900}


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (error(400, "The response was filtered.", code="content_filter"), "content filter"),
        (error(403, "This model requires moderation. Your input was flagged."), "content filter"),
        (completion(None, "content_filter"), "content filter"),
        (completion({"content": None, "refusal": "I cannot help."}, "stop"), "content filter"),
        (completion({"content": "great"}, "length"), "no log-probabilities"),
        (completion({"content": None, "reasoning": "Hm"}, "length"), "on reasoning"),
    ],
)
def test_one_unanswered_input_is_reported_and_many_stop_the_run(server, refusal, cause):
    def refusing(start):
        return lambda path, request: refusal if asked(request).startswith(start) else PLAIN(path, request)

    clean, _ = scores(server, PLAIN)
    found, (warning,) = scores(server, refusing("Text 1."))
    assert found == [clean[0], [0, 0], *clean[2:]] and warning.startswith("1 of 4 inputs") and cause in warning
    with pytest.raises(RunError, match=cause):
        scores(server, refusing("Text"), INPUTS, journal=Path("replies"))
    assert scores(server, PLAIN, journal=Path("replies")) == (clean, [])


def test_one_refused_text_with_many_prompts_does_not_stop_a_run(server):
    inputs = [(Segment("text", "Bad"), Segment("prompt", f" {n}"), Segment("answer")) for n in range(20)]
    refusal = completion(None, "content_filter")
    with connected(server, lambda path, r: refusal if "Bad" in asked(r) else PLAIN(path, r), False) as (lm, usage):
        assert lm.generate([Request(each, 1, 0) for each in inputs], Decoding(1, "", 8, False)) == [[""]] * 20
        assert sum(usage.failed.values()) == 20


def test_a_run_with_a_filtered_row_finishes_and_says_so(cli, remote, server):
    rude = tuple(text for text, _ in SHORT_ROWS[::8])
    refusal = error(400, "Filtered", code="content_filter")
    server.upstream = lambda path, r: refusal if asked(r).startswith(rude) else PLAIN(path, r)
    cli("train", *remote, "run.dir=run")
    assert any("content filter" in warning for warning in RunFolder(Path("run")).result().warnings)


def test_an_occasional_reply_without_log_probabilities_is_asked_for_again(server):
    clean = scores(server, PLAIN)
    routed = iter([TEXT_ONLY, PLAIN] * 9)
    assert scores(server, lambda path, request: next(routed)(path, request), concurrency=1, logprobs=20) == clean


def test_retries_outlast_a_limit_of_requests_a_minute(server, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", FIRST_WAIT)
    server.fault, settings = lambda number: 429, compose(ENDPOINT | {"task_lm.url": server.url}).task_lm
    for probing in (True, False):
        pauses = Pauses()
        with pytest.raises(ServerDown):
            client.Client(settings, probing).send({"prompt": "Hm"}, pauses)
        assert 90 < sum(pauses.seconds) < 180


def test_an_empty_account_is_not_tried_again(server):
    with pytest.raises(UserError, match="credit"):
        scores(server, lambda *_: error(429, "You exceeded your current quota.", code="insufficient_quota"))
    assert len(server.arrivals) == 1


@pytest.mark.parametrize("space", ["", " ", "\u2581", "\u0120"])
def test_a_token_is_found_however_its_space_is_listed(space):
    listed = {f"{space}great": -1, f"{space}ter": -2, " ": -3}
    content = json.dumps({"choices": [{"text": " great", "logprobs": {"top_logprobs": [listed]}}]})
    assert scores_from_log_probs(parse_reply(content, {"prompt": ""}).top, [" terrible", " great"]) == [-2, -1]


@pytest.mark.parametrize("at_openai", [False, True])
def test_openais_headers_go_to_openai_alone(server, monkeypatch, at_openai):
    monkeypatch.setenv("OPENAI_ORG_ID", "private-org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "private-project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private-gateway\nAuthorization: private-key")
    if at_openai:
        monkeypatch.setattr(client, "OPENAI_HOST", "127.0.0.1")
    scores(server, PLAIN)
    assert sum("private" in value for value in server.header_values) == 4 * at_openai


def test_the_journals_of_the_first_release_still_answer(server):
    Path("replies").write_text('{"format": 1}\n["13ba8c84903d0b3b9c368ca5", [-7.0, -8.0], 3]\n')
    assert scores(server, PLAIN, INPUTS[:1], journal=Path("replies")) == ([[-7, -8]], [])


def test_cut_texts_are_counted(server):
    inputs = [(Segment("text", text * 99), Segment("prompt", p), Segment("answer")) for text in "ab" for p in "xy"]
    assert scores(server, PLAIN, [*inputs, *INPUTS[:2]], max_length=16)[1][0].startswith("2 texts were cut")


def test_extra_fields_keep_their_types_however_they_are_given():
    extra = {"options": {"think": False, "ids": [1, 2]}, "effort": "none", "temperature": None}
    Path("own.yaml").write_text(
        "task_lm:\n  extra: {options: {think: false, ids: [1, 2]}, effort: none, temperature: }"
    )
    dotted = {"options.think": "false", "options.ids": "[1,2]", "effort": "none", "temperature": "null"}
    for given in (
        {"task_lm.extra": json.dumps(extra)},
        {"task_lm.extra": "{options:{think:false,ids:[1,2]},effort:none,temperature:null}"},
        {f"task_lm.extra.{key}": value for key, value in dotted.items()},
        from_mapping({"task_lm": {"extra": extra}}),
        from_file(Path("own.yaml")),
    ):
        settings = compose(ENDPOINT | given)
        assert settings.task_lm.extra == extra
    assert amend(settings, {"task_lm.extra.more.text": "${x}"}).task_lm.extra == extra | {"more": {"text": "${x}"}}
    assert choices("task_lm.extra", "{a:1,b:2},{a:2}") == ["{a:1,b:2}", "{a:2}"]


def test_a_null_field_is_left_out(server):
    scores(server, PLAIN, extra={"temperature": None, "prompt_cache_key": "a"})
    assert all(b"temperature" not in each and b"prompt_cache_key" in each for each in server.answered)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("task_lm.extra={api_key:hunter2-hunter2}", "no key or password"),
        ("task_lm.extra.extra_headers.X-Gate=hunter2-hunter2", "no key or password"),
        (f"task_lm.extra.user={KEY}", "no key or password"),
        ("task_lm.extra.user=in-the-environment", "no key or password"),
        ("task_lm.extra={api_key:hunter2-hunter2", "Could not read task_lm.extra"),
        ("task_lm.extra=hunter2-hunter2", "Could not read task_lm.extra"),
        ("task_lm.extra.stream=true", "cannot set stream"),
    ],
)
@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_bad_extra_fields_are_refused_without_being_shown(cli, monkeypatch, given, message, sweep):
    monkeypatch.setenv("PROMPTOPT_API_KEY", "in-the-environment")
    err = cli("train", *sweep, *(f"{key}={value}" for key, value in ENDPOINT.items()), given, code=2).err
    assert message in err and not any(secret in err for secret in ("hunter2", KEY, "in-the-environment"))
    assert not Path("runs").exists()


def test_extra_fields_need_an_endpoint():
    with pytest.raises(UserError, match=r"Set task_lm\.url"):
        compose({"task_lm.extra.top_k": "5"})


def test_a_reply_in_chunks_is_read_without_its_thought(server):
    def upstream(path, body):
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Not terrible."}]}
        return completion({"content": [thought, {"type": "text", "text": "great"}]}, "stop")

    found, warnings = scores(server, upstream)
    assert all(great > terrible for terrible, great in found) and not warnings
