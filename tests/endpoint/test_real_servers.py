"""SmolLM2-135M-Instruct behind real servers. Set LLAMA_SERVER to that program's path to test llama.cpp's too."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from promptopt.data.examples import Example
from promptopt.models.model import Segment
from promptopt.models.opening import open_lm, probed
from promptopt.models.store import Store
from promptopt.prompts.messages import Conversation
from promptopt.settings import TaskLMSettings
from promptopt.tasks.biased import BiasedReply, first_tokens
from tests.endpoint.servers import MODEL, Proxy, forwarding, serving
from tests.models.opened import USUAL
from tests.tiny import ROWS, write_csv

pytestmark = pytest.mark.real_models


@pytest.mark.slow
def test_transformers_serve(cli, tiny, tmp_path):
    rows = [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo")]
    write_csv(Path("capitals.csv"), rows)
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--device", "cpu", "--dtype", "float32"]
    with serving(command, tmp_path / "server.log") as url, Proxy(forwarding(url)) as proxy:
        task = [f"task_lm.url={proxy.url}", f"task_lm.name={MODEL}", "task_lm.concurrency=1", "data.test=capitals.csv"]
        task.append("task.template={prompt} {text}? {mask}")
        asking = ["--prompt", "What is the capital of", "--json"]
        proxy.fault = {3: 429, 4: 500, 5: "cut"}.get
        finished = cli("eval", *task, *asking, "prompt.style=words")
        assert "classifying from the generated text" in finished.err and "tried again" in finished.err
        assert json.loads(finished.out)["metrics"]["accuracy"] == 1
        cli("eval", *task, "task=generate", "task.max_new_tokens=8", *asking, "--save", "said.jsonl")
        said = [json.loads(line) for line in Path("said.jsonl").read_text().splitlines()]
        assert [each["reference"] in each["prediction"] for each in said] == [True] * 3
        assert "other/model" in cli("eval", *task, "task_lm.name=other/model", code=2).err


@pytest.mark.skipif(not os.environ.get("LLAMA_SERVER"), reason="set LLAMA_SERVER to the path of llama-server")
def test_llama_server_agrees_with_the_local_model(tmp_path):
    from tests.endpoint.gguf_file import write_gguf

    def probabilities(words, prompt, **settings):
        given = TaskLMSettings(name=MODEL, **USUAL | settings | {"max_length": 512})
        inputs = [(Segment("text", text), Segment("prompt", prompt), Segment("answer")) for text, _ in ROWS[:16]]
        with closing(open_lm(probed(given, scores_words=True), "cpu", Store(None))) as lm:
            return softmax(lm.score(inputs, words), axis=1)

    cases = [
        {"words": [" terrible", " great"], "prompt": " It was", "chat": False},
        {"words": ["No", "Yes"], "prompt": " Is this review positive? Say Yes or No."},
    ]
    command = [os.environ["LLAMA_SERVER"], "--model", write_gguf(MODEL, tmp_path / "model.gguf"), "--threads", "1"]
    with serving([*command, "--ctx-size", "2048"], tmp_path / "server.log") as url:
        for case in cases:
            local = probabilities(**case)
            remote = probabilities(**case, url=f"{url}/v1")
            print(f"Largest difference {abs(local - remote).max():.4f} for {case}")
            assert local[:, 0].std() > 0.03
            np.testing.assert_allclose(remote, local, atol=0.02, rtol=0)


@pytest.mark.skipif(not os.environ.get("LLAMA_SERVER"), reason="set LLAMA_SERVER to the path of llama-server")
def test_llama_server_continues_a_reply_under_a_bias_as_the_local_model_does(tmp_path):
    from tests.endpoint.gguf_file import write_gguf

    def replies(**settings):
        given = TaskLMSettings(name=MODEL, **USUAL | settings | {"max_length": 512, "chat": True})
        with closing(open_lm(probed(given, scores_words=True), "cpu", Store(None))) as lm:
            assert lm.applies_bias() and lm.continues_reply()
            prompt = Conversation.of(lm, [{"role": "user", "content": "Judge this: {text}"}]).opening_with("It was")
            rows = [Example({"text": text}, label) for text, label in ROWS[:16]]
            words = first_tokens(lm, {"negative": "terrible", "positive": "great"}, " ")
            return [each.prediction for each in BiasedReply.fitted(lm, prompt, words, rows, None).predict(rows)]

    command = [os.environ["LLAMA_SERVER"], "--model", write_gguf(MODEL, tmp_path / "model.gguf"), "--threads", "1"]
    with serving([*command, "--ctx-size", "2048"], tmp_path / "server.log") as url:
        remote = replies(url=f"{url}/v1")
    assert remote == replies() and len(set(remote)) == 2
