"""Methods on llama.cpp's server. LLAMA_SERVER names the program, and CHAT_GGUF a file of SmolLM2-135M-Instruct."""

import json
import os
import random
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from statistics import fmean
from typing import Any, Literal

import chat
import psutil
from case import Case, Figures, Method, read_rows

TASKS = ("emotion", "trec")
EXAMPLES = 12
# DSPy's searches are sized to take a few minutes on a CPU server, as ours does.
CANDIDATES = 8
GEPA_CALLS = 400
DEV_ROWS = 32
TEST_ROWS = 100
START_SECONDS = 60


@contextmanager
def server() -> Iterator[tuple[str, psutil.Process]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "--model", os.environ["CHAT_GGUF"], "--port", str(port), "--parallel", "1"]
    command += ["--threads", os.getenv("OMP_NUM_THREADS", "-1"), "--ctx-size", "8192", "--flash-attn", "off"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(START_SECONDS):
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1", process
        finally:
            process.kill()


def replies(request: dict[str, Any], texts: Sequence[str]) -> Iterator[str]:
    with server() as (url, _):
        for text in texts:
            body = json.dumps(chat.filled(request, text)).encode()
            with urllib.request.urlopen(f"{url}/chat/completions", body) as reply:
                yield json.load(reply)["choices"][0]["message"]["content"]


def through_server(case: Case) -> Figures:
    """A whole run without opening words. Its time is the client's and the server's, with the final evaluation."""
    with server() as (url, process):
        endpoint = [f"task_lm.url={url}", "task_lm.name=smollm2", "task_lm.concurrency=1"]
        run = case.train_cold(*case.suite, *endpoint, "budget.steps=0", f"data.max_test={TEST_ROWS}")
        seconds = run.cost["cpu_seconds"] + sum(process.cpu_times()[:2])
    return chat.ladder(run) | {"cpu_seconds": seconds}


def with_dspy(optimizer: str, case: Case) -> Figures:
    """It gets the rows of `served`, and JSON replies that the server limits to the labels. Its time is the search's."""
    import dspy

    from promptopt.search.sampling import capped

    run = case.train(*chat.settings(case), name="chat")
    splits = run.read("run-data.json")["splits"]
    train, dev = (
        [dspy.Example(text=fields["text"], label=label).with_inputs("text") for fields, label, *_ in splits[name]]
        for name in ("train", "dev")
    )
    random.Random(0).shuffle(train)
    dev = random.Random(0).sample(dev, DEV_ROWS)
    tested = capped(read_rows(case.test), TEST_ROWS, run.read("run.json")["settings"]["data"]["seed"])
    test = [dspy.Example(text=text, label=label) for text, label in tested]
    labels = tuple(sorted({row.label for row in train}))
    fields = {"text": (str, dspy.InputField()), "label": (Literal[labels], dspy.OutputField())}
    program = dspy.Predict(dspy.Signature(fields, f"Classify the text as {', '.join(labels)}."))

    def is_right(row: Any, said: Any, trace: Any = None, name: Any = None, own_trace: Any = None) -> float:
        return float(row.label == said.label)

    with server() as (url, process):
        # DSPy asks for a schema only from models that it knows, so the request names one itself.
        schema = {"type": "object", "properties": {"label": {"enum": list(labels)}}, "required": ["label"]}
        model = partial(dspy.LM, "openai/smollm2", model_type="chat", api_base=url, api_key="none", cache=False)
        only_labels = {"response_format": {"type": "json_schema", "json_schema": {"name": "label", "schema": schema}}}
        dspy.configure(lm=model(temperature=0, max_tokens=32, extra_body=only_labels), adapter=dspy.JSONAdapter())
        started = time.process_time()
        if optimizer == "gepa":
            writer = model(temperature=1, max_tokens=200)
            search = dspy.GEPA(is_right, max_metric_calls=GEPA_CALLS, reflection_lm=writer, num_threads=1)
        else:
            sizes = {"max_labeled_demos": EXAMPLES, "num_candidate_programs": CANDIDATES}
            search = dspy.BootstrapFewShotWithRandomSearch(is_right, num_threads=1, **sizes)
        best = search.compile(program, trainset=train, valset=dev)
        seconds = time.process_time() - started + sum(process.cpu_times()[:2])
        accuracy = 100 * fmean(is_right(row, best(text=row.text)) for row in test)
    return {"accuracy": accuracy, "cpu_seconds": seconds}


METHODS = {
    "served": Method(
        "The chat recipe through llama.cpp", through_server, TASKS, against=["dspy_few_shot", "dspy_gepa"]
    ),
    "served_request": Method(
        "`chat`'s request on llama.cpp", partial(chat.against_replies, reply_to=replies), chat.TASKS
    ),
    "dspy_few_shot": Method("DSPy's search for examples (`dspy[litellm]`)", partial(with_dspy, "few_shot"), TASKS),
    "dspy_gepa": Method("DSPy's GEPA, with the same model as its writer", partial(with_dspy, "gepa"), TASKS),
}
