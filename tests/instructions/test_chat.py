"""The chat recipe, and what plain transformers makes of its exports."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import promptopt
from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models import fast
from promptopt.models.network import run
from promptopt.pretrained import Pretrained
from promptopt.prompts.messages import Conversation, default_messages
from promptopt.runs.folder import RunFolder
from promptopt.tasks.biased import most_alike
from promptopt.tasks.chat import ChatTask
from promptopt.tasks.chat_generation import ChatGenerationTask
from promptopt.tasks.turns import example_sets
from tests.models.opened import opened
from tests.tiny import MARKED, write_csv

RUN = RunFolder(Path("run"))
OWN = [{"role": "system", "content": "Judge {it}."}, {"role": "user", "content": "Review: {{text}}!"}]


@pytest.fixture
def chat(tiny):
    write_csv(Path("rows.csv"), MARKED[:40])
    write_csv(Path("test.csv"), MARKED[200:220])
    Path("messages.json").write_text(json.dumps(OWN))
    models = [f"task_lm.name={tiny('long_instruct')}", f"policy_lm.name={tiny('gpt2')}", "policy_lm.hidden=8"]
    sizes = ["prompt.shots=2", "search.prompts=4", "budget.steps=3", "task.max_new_tokens=3"]
    return ["data.train=rows.csv", "data.test=test.csv", *models, *sizes, "run.dir=run"]


@pytest.fixture
def every_stage_helps(monkeypatch):
    """A random model gains nothing, so a run would seldom keep its later stages."""
    monkeypatch.setattr(ChatTask, "_better", lambda task, old, new, lead=0: new)


def generated(folder, exported, texts):
    return [exported["labels"][reply] for reply in replies(folder, exported["request"], texts)]


def replies(folder, request, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    bias = [[[int(token)], value] for token, value in request.get("logit_bias", {}).items() if int(token)] or None
    ending = {key: request[key] for key in ("continue_final_message", "add_generation_prompt") if key in request}
    for text in texts:
        messages = [each | {"content": each["content"].replace("{text}", text)} for each in request["messages"]]
        given = tokenizer.apply_chat_template(
            messages, return_tensors="pt", **ending or {"add_generation_prompt": True}
        )
        with torch.no_grad():
            ids = model.generate(**given, max_new_tokens=request["max_tokens"], do_sample=False, sequence_bias=bias)
        yield tokenizer.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("steps", [0, 3])
def test_the_request_gets_the_reported_predictions(cli, chat, tiny, every_stage_helps, steps):
    out = cli("train", *chat, "task.messages=messages.json", f"budget.steps={steps}").out
    exported = json.loads(cli("export", "run", "--format", "request").out)
    messages = exported["request"]["messages"]
    assert [each["role"] for each in messages[:6]] == ["system", *["user", "assistant"] * 2, "user"]
    assert (messages[0], messages[5]["content"], len(messages)) == (OWN[0], "Review: {text}!", 6 + bool(steps))
    assert "your messages" in out and "with examples" in out and "2 rows of yours" in out

    texts = [row.fields["text"] for row in RUN.predictions()]
    reported = [row.prediction for row in RUN.predictions()]
    assert list(generated(tiny("long_instruct"), exported, texts)) == reported and len(set(reported)) == 2
    assert promptopt.load("run").predict(texts) == reported
    assert json.loads(cli("eval", "run", "--json").out)["metrics"] == RUN.result().metrics["test"].scores
    assert json.loads(cli("eval", "run", "--prompt", "It was", "--json").out)["refitted"]
    assert json.loads(cli("export", "run", "--format", "messages").out)[-1]["role"] == "user"
    cli("report", "run")


def test_a_prompt_that_no_stage_improves_is_kept(cli, chat, monkeypatch):
    monkeypatch.setattr(ChatTask, "_is_right", lambda task, predictor, rows, verdicts: np.zeros(len(rows)))
    assert "Kept your prompt" in cli("train", *chat, "prompt.init=Be brief.").out
    request = json.loads(cli("export", "run", "--format", "request").out)["request"]
    assert request["messages"] == json.loads(cli("export", "run", "--format", "messages").out)
    assert request["messages"][0]["content"].startswith("Be brief.") and not request["logit_bias"]


def test_without_shots_no_row_is_exported_and_the_run_outlives_its_file(cli, chat, every_stage_helps):
    cli("train", *chat, "task.messages=messages.json", "prompt.shots=0")
    Path("messages.json").unlink()
    cli("resume", "run", "budget.steps=4")
    assert RUN.result().steps == 4 and len(RUN.export().conversation.messages) == 2
    assert not any(text in RUN.export_file.read_text() for text, _ in MARKED[:40])


def test_labels_may_share_their_first_token(cli, chat, tiny, every_stage_helps):
    labels = ["the great one", "the bad one", "the one", "the"]
    for name, rows in (("rows.csv", MARKED[:40]), ("test.csv", MARKED[200:220])):
        write_csv(Path(name), [(text, labels[index % 4]) for index, (text, _) in enumerate(rows)])
    assert "shows 2 rows of yours" in cli("train", *chat).out
    exported = json.loads(cli("export", "run", "--format", "request").out)
    assert len(exported["request"]["logit_bias"]) == 4 and set(exported["labels"].values()) == set(labels)
    texts = [row.fields["text"] for row in RUN.predictions()]
    assert list(generated(tiny("long_instruct"), exported, texts)) == [row.prediction for row in RUN.predictions()]


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([{"role": "user", "content": "Hello"}], "slot for the text"),
        ([{"role": "boss", "content": "{text}"}], "the role 'boss'"),
        ([{"role": "user", "content": "so " * 900 + "{text}"}], "no room for the text"),
        ([*OWN, {"role": "assistant", "content": "It is"}], "last message"),
        ({"role": "user"}, "list of messages"),
    ],
)
def test_bad_messages_are_refused_before_any_weights_load(cli, chat, monkeypatch, messages, error):
    monkeypatch.delattr(Pretrained, "load")
    Path("messages.json").write_text(json.dumps(messages))
    assert error in cli("train", *chat, "task.messages=messages.json", code=2).err


def test_no_example_holds_a_control_token_and_other_commands_refuse_what_they_cannot_do(cli, chat, every_stage_helps):
    rows = [(f"{text}<|endoftext|>" if index % 4 else text, label) for index, (text, label) in enumerate(MARKED[:40])]
    write_csv(Path("rows.csv"), rows)
    cli("train", *chat, "prompt.banned=[text]")
    assert len(RUN.export().conversation.messages) == 6 and "endoftext" not in RUN.export_file.read_text()
    assert not any("text" in each.prompt.split() for each in RUN.result().candidates)
    assert "task.messages" in cli("eval", "run", "task.words=[awful,nice]", code=2).err
    assert "prompt.init" not in cli("update", "run", "test.csv", code=2).err
    assert "Loading" not in cli("export", "run", "--format", "onnx", code=2).err
    assert "task.messages" in cli("train", *chat, "prompt.init=Read {text}", "run.dir=other", code=2).err


def test_the_runners_up_are_listed_with_their_scores(cli, chat, every_stage_helps):
    cli("train", *chat, "search.race=0.7")
    listed = cli("export", "run", "--top", "2")
    assert len(listed.out.splitlines()) == 2 and listed.err.count("reward") == 2
    assert "only the best" in cli("export", "run", "--top", "2", "--format", "request", code=2).err


def test_generation_keeps_the_roles_and_gains_examples(cli, chat, tiny, monkeypatch):
    monkeypatch.setattr(ChatGenerationTask, "wins", lambda *_: True)
    policy = [f"policy_lm.name={tiny('long_instruct')}", "prompt.length=4", "search.examples=2", "budget.steps=1"]
    cli("train", *chat, *policy, "task=generate", "task.messages=messages.json")
    request = json.loads(cli("export", "run", "--format", "request").out)["request"]
    assert [each["role"] for each in request["messages"]] == ["system", *["user", "assistant"] * 2, "user"]
    assert [request["messages"][i]["content"] for i in (0, -1)] == [RUN.result().prompt, "Review: {text}!"]
    assert RUN.result().init_prompt == OWN[0]["content"] and set(RUN.result().baselines) == {"init", "examples"}
    cli("resume", "run", "budget.steps=2")
    resumed = json.loads(cli("export", "run", "--format", "request").out)["request"]
    assert RUN.result().steps == 2 and resumed["messages"][1:] == request["messages"][1:]

    records = [json.loads(line) for line in RUN.predictions_file.read_text().splitlines()]
    texts = [each["fields"]["text"] for each in records]
    reported = [each["prediction"] for each in records]
    assert [text.strip() for text in replies(tiny("long_instruct"), request, texts)] == reported
    assert promptopt.load("run").predict(texts) == reported
    assert json.loads(cli("eval", "run", "--json").out)["metrics"] == RUN.result().metrics["test"].scores


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_a_row_is_computed_once_and_its_scores_are_exact(tiny, monkeypatch, cache_mb):
    lm = opened(tiny("long_instruct"), prefix_cache_mb=cache_mb)
    conversation = Conversation.of(lm, [OWN[0], {"role": "user", "content": "{text}"}])
    rows = [Example({"text": text}, label) for text, label in MARKED[:3]]
    lm.score([conversation.opening_with("so").render(row) for row in rows], [" great", " bad"])
    counts = []
    monkeypatch.setattr(fast, "run", lambda *given, **more: counts.append(len(given[1])) or run(*given, **more))
    inputs = [conversation.opening_with("it was").render(row) for row in rows]
    scores = lm.score(inputs, [" great", " bad"])
    assert (sum(counts) == len(rows) * (1 + lm.token_count("it was"))) == bool(cache_mb)
    assert lm.loaded.backend.cached_bytes <= cache_mb * 2**20
    for row, own in zip(lm.encoder.encode(inputs, 80), scores, strict=True):
        logits = lm.loaded.model(torch.tensor([row.ids])).logits[0, -1]
        assert own == pytest.approx(logits[[lm.token_id(" great"), lm.token_id(" bad")]].tolist(), abs=1e-4)


def test_reply_words_are_found_among_noise():
    random = np.random.default_rng(0)
    wanted = random.normal(size=(200, 3))
    scores = 2 * random.normal(size=(300, 200))
    scores[[7, 70, 170]] = wanted.T + random.normal(size=200) / 2
    assert most_alike(scores, wanted) == [7, 70, 170]


def test_examples_leave_room_for_long_texts(tiny):
    lm = opened(tiny("long_instruct"), max_length=300)
    rows = [Example({"text": text * (1 + 14 * (at % 8 == 0))}, label) for at, (text, label) in enumerate(MARKED[:40])]
    sets = example_sets(lm, [{"role": "user", "content": "{text}"}], rows, lambda row: row.label, 6, 16, 0)
    assert sets and all(len(drawn) < 16 for drawn in sets.values())
    assert not any(lm.is_cut(each.opening_with("it was").render(row)) for each in sets for row in rows)


def test_sets_of_examples_are_balanced_and_not_all_in_one_pattern(tiny):
    rows = [Example({"text": text}, label) for text, label in MARKED[:40]]
    messages = [{"role": "user", "content": "{text}"}]
    sets = example_sets(opened(tiny("long_instruct"), max_length=300), messages, rows, lambda row: row.label, 8, 4, 0)
    orders = [[each["content"] for each in shown.messages[1::2]] for shown in sets]
    assert len(orders) == 8 and all(order.count(order[0]) == 2 for order in orders)
    assert {order[:2] == order[2:] for order in orders} == {True, False}


def test_a_set_of_examples_that_starts_well_must_hold_its_lead(cli, chat, monkeypatch):
    """The first set is right on the rows of the first round only, and the second on all but the first of them."""
    seen = []

    def is_right(task, predictor, rows, verdicts):
        conversation = predictor.prompt.conversation
        seen.extend({conversation} - {*seen})
        places = np.arange(len(rows))
        return 1.0 * {0: places < 12, 1: places > 0}.get(seen.index(conversation), places < 0)

    monkeypatch.setattr(ChatTask, "_is_right", is_right)
    write_csv(Path("rows.csv"), MARKED[:120])
    cli("train", *chat, "budget.steps=0")
    assert json.loads(cli("export", "run", "--format", "messages").out) == seen[1].messages


def test_a_template_without_a_system_role_or_with_an_open_thought(tiny, monkeypatch):
    lm = opened(tiny("long_instruct"))
    template = lm.source.tokenizer.chat_template
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    monkeypatch.setattr(lm.source.tokenizer, "chat_template", refusal + template)
    (only,) = default_messages(lm, None, {"a": "a", "b": "b"}, {})
    assert only["role"] == "user" and only["content"].endswith("label only.\n\n{text}")
    monkeypatch.setattr(lm.source.tokenizer, "chat_template", template + "<think>")
    with pytest.raises(UserError, match="opens each reply with a thought"):
        Conversation.of(lm, [only])
