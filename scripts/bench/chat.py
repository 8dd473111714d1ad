"""The chat recipe, its controls, and what plain `generate` makes of its exports."""

import json
import time
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from case import SUITE, Case, Figures, Method, Run

TASKS = [task for task in SUITE if task != "banking77"]
TEST_ROWS = 200
BIAS_ROWS = 64
TIMED_PASSES = 12
LARGER = ["task_lm.name=HuggingFaceTB/SmolLM2-360M-Instruct", "data.max_test=100"]


def settings(case: Case) -> list[str]:
    if case.task == "messages":
        return ["task=messages_chat", f"seed={case.seed}"]
    return [*case.suite, "task_lm=smollm2-instruct", f"data.max_test={TEST_ROWS}"]


def ladder(run: Run) -> Figures:
    stages = {key: run.test_score(key) for key, scores in run.read("result.json")["baselines"].items() if scores}
    export = run.read("prompt.json")["conversation"]
    has_examples = len(export["plain_messages"]) > 2
    return {"accuracy": run.test_score(), "messages": stages["examples" if has_examples else "init"]} | stages


def chat(more: list[str], case: Case) -> Figures:
    run = case.train(*settings(case), *more)
    return ladder(run) | run.search()


def chat_time(case: Case) -> Figures:
    run = case.train_cold(*settings(case))
    return ladder(run) | run.search() | run.cost


def controls(more: list[str], case: Case) -> Figures:
    """What a user could do by hand: allow only the labels, or show two random examples a class and fit a bias."""
    from promptopt.config.compose import compose
    from promptopt.config.overrides import from_arguments
    from promptopt.prompts.messages import Conversation, with_turns
    from promptopt.prompts.prompt import Verbalizer
    from promptopt.search.sampling import capped
    from promptopt.tasks.biased import first_tokens
    from promptopt.tasks.chat import ChatTask
    from promptopt.tasks.classifiers import WordClassifier
    from promptopt.tasks.verbalizers import calibrated
    from promptopt.workflows.splits import read_splits

    given = compose(from_arguments([*settings(case), *more, *case.settings]))
    task = ChatTask(given, read_splits(given).splits, {}, False)
    test = capped(task.splits.test, given.data.max_test, given.data.seed)
    # Labels that share their first token are scored whole.
    words = first_tokens(task.lm, task.names, "") or {label: [name] for label, name in task.names.items()}
    count = 2 * len(task.names)
    turns = [(row.fields["text"], task.answer(row)) for row in task.train[:count]]
    shown = Conversation.of(task.lm, with_turns(task.own.messages, turns))
    only_labels = WordClassifier.of(task.prompt(""), task.lm, Verbalizer(words))
    unbiased = replace(only_labels, prompt=shown.opening_with(""))
    rows = task.train[count:][:BIAS_ROWS]
    biased = replace(unbiased, verbalizer=calibrated(words, unbiased.scores(rows), rows))
    predictors = {"only_labels": only_labels, "examples": task.by_reply(shown), "bias": biased}
    return {key: 100 * each.evaluate(test, "test").metrics.scores["accuracy"] for key, each in predictors.items()}


def filled(request: dict[str, Any], text: str) -> dict[str, Any]:
    messages = [each | {"content": each["content"].replace("{text}", text)} for each in request["messages"]]
    return request | {"messages": messages}


def generated(request: dict[str, Any], texts: Sequence[str]) -> Iterator[str]:
    """Yield the replies of transformers' `generate`. It is given its own cache of the tokens that all rows share."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(request["model"])
    model = AutoModelForCausalLM.from_pretrained(request["model"], dtype=torch.float32)
    ending = {"continue_final_message" if request.get("continue_final_message") else "add_generation_prompt": True}
    inputs = [tokenizer.apply_chat_template(filled(request, x)["messages"], **ending)["input_ids"] for x in texts]
    shared = next(place for place, tokens in enumerate(zip(*inputs, strict=False)) if len(set(tokens)) > 1)
    with torch.no_grad():
        start = model(torch.tensor([inputs[0][:shared]])).cache
    bias = [[[int(token)], value] for token, value in request.get("logit_bias", {}).items()]
    for ids in inputs:
        options = {"max_new_tokens": request["max_tokens"], "do_sample": False, "sequence_bias": bias or None}
        reply = model.generate(torch.tensor([ids]), cache=deepcopy(start), **options)[0, len(ids) :]
        yield tokenizer.decode(reply, skip_special_tokens=True)


def against_replies(case: Case, reply_to: Any) -> Figures:
    """Compare the labels that the run reported with those of `reply_to(request, texts)`."""
    from promptopt.models.mentions import named_label

    run = case.train(*settings(case), name="chat")
    exported = json.loads(case.promptopt("export", run.path, "--format", "request").output)
    rows = run.read("predictions.jsonl")
    replies = reply_to(exported["request"], [row["fields"]["text"] for row in rows])
    # Without a bias, the reply is free text.
    said = [exported["labels"].get(reply) or named_label(reply, exported["labels"]) for reply in replies]
    shares = {
        key: 100 * fmean(label == row[field] for label, row in zip(said, rows, strict=True))
        for key, field in (("accuracy", "label"), ("same_label", "prediction"))
    }
    return shares | {"reported": run.test_score()}


def step_rate(case: Case) -> Figures:
    """The queries a second in a run's steps, and with one pass of transformers over the whole request for each."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = case.train(*settings(case), name="chat")
    first, *_, last = run.read("metrics.jsonl")
    ours = (last["queries"] - first["queries"]) / (last["seconds"] - first["seconds"])
    request = json.loads(case.promptopt("export", run.path, "--format", "request").output)["request"]
    tokenizer = AutoTokenizer.from_pretrained(request["model"])
    model = AutoModelForCausalLM.from_pretrained(request["model"], dtype=torch.float32)
    texts = [row["fields"]["text"] for row in run.read("predictions.jsonl")[:TIMED_PASSES]]
    inputs = [tokenizer.apply_chat_template(filled(request, x)["messages"], return_tensors="pt") for x in texts]
    started = time.process_time()
    with torch.no_grad():
        for each in inputs:
            model(**each, logits_to_keep=1, use_cache=False)
    theirs = len(inputs) / (time.process_time() - started)
    return {"queries_a_second": ours, "full_passes_a_second": theirs, "times_full_passes": ours / theirs}


METHODS = {
    "chat": Method(
        "The chat recipe on SmolLM2-135M-Instruct",
        partial(chat, []),
        [*TASKS, "banking77", "messages"],
        seeds=2,
        against=[
            "chat_controls.only_labels",
            "chat_controls.bias",
            "messages:chat_controls.examples",
            "chat_random",
            "opening:chat_random.opening",
            "opening:chat.replies",
        ],
    ),
    "chat_random": Method("`chat` with random opening words", partial(chat, ["learner=random"]), [*TASKS, "messages"]),
    "chat_controls": Method("The controls of `chat`", partial(controls, []), TASKS, seeds=2),
    "chat_360m": Method(
        "`chat` on the 360M model, without opening words",
        partial(chat, [*LARGER, "budget.steps=0"]),
        TASKS,
        against=["chat_360m_controls.only_labels", "chat_360m_controls.bias"],
    ),
    "chat_360m_controls": Method("The controls of `chat_360m`", partial(controls, LARGER), TASKS),
    "chat_generate": Method(
        "`chat`'s request in plain `generate`", partial(against_replies, reply_to=generated), TASKS
    ),
    "chat_steps": Method("The speed of `chat`'s steps", step_rate, ["trec", "emotion"]),
    "chat_time": Method("The README's first command, from an empty cache", chat_time, ["messages", *TASKS]),
}
