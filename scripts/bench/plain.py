"""The work of a step without promptopt: as the paper's code does it, and in two carefully tuned ways."""

import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

BATCH_TOKENS = 1536
REPEATS = 3
# The layer that BERTScore reads in distilroberta.
CONTENT_LAYER = 5

# From token ids, an attention mask and the answers' positions to the logits of the labels.
Forward = Callable[[Tensor, Tensor, Tensor], Any]


class AnswerOnly(torch.nn.Module):
    """The model with its head at the answer only, and for the first few tokens only, which stand for label words."""

    def __init__(self, model: Any, labels: int) -> None:
        super().__init__()
        head = model.lm_head
        output = model.get_output_embeddings()
        self.base = model.base_model
        self.head = torch.nn.Sequential(*([] if head is output else [head.dense, torch.nn.GELU(), head.layer_norm]))
        self.weight = output.weight[:labels].detach()
        self.bias = None if output.bias is None else output.bias[:labels].detach()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, answers: Tensor) -> Tensor:
        hidden = self.base(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state
        at_answer = hidden.gather(1, answers[:, None, None].expand(-1, 1, hidden.shape[-1]))[:, 0]
        return torch.nn.functional.linear(self.head(at_answer), self.weight, self.bias)


def in_onnx(module: AnswerOnly) -> Forward:
    import onnxruntime

    mask = (torch.arange(11) < torch.tensor([[11], [9], [7]])).long()
    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 1: free}, {0: free, 1: free}, {0: free})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        example = (torch.full((3, 11), 100), mask, mask.sum(1) - 1)
        torch.onnx.export(module.eval(), example, f"{folder}/model.onnx", dynamic_shapes=shapes, verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]


def score(tokenizer: Any, forward: Forward, inputs: list[str], rows: int | None) -> np.ndarray:
    """Score the inputs in their order and `rows` at a time. Without `rows`, inputs of like length share a batch."""
    ids = tokenizer(inputs).input_ids
    order = list(range(len(ids))) if rows else sorted(range(len(ids)), key=lambda i: -len(ids[i]))
    found = []
    while len(found) < len(order):
        left = order[len(found) :]
        chosen = left[: rows or max(1, BATCH_TOKENS // len(ids[left[0]]))]
        batch = tokenizer.pad({"input_ids": [ids[i] for i in chosen]}, return_tensors="pt")
        if tokenizer.mask_token:
            answers = (batch.input_ids == tokenizer.mask_token_id).int().argmax(1)
        else:
            answers = batch.attention_mask.sum(1) - 1
        found.extend(np.asarray(forward(batch.input_ids, batch.attention_mask, answers)))
    return np.array(found)[np.argsort(order)]


@torch.no_grad()
def scoring_rates(name: str, prompts: list[str], texts: list[str], labels: int) -> dict[str, float]:
    """The queries a second of each way. The paper's is one padded pass a prompt, with logits for every token."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind = hf.AutoModelForMaskedLM if tokenizer.mask_token else hf.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    ending = f" {tokenizer.mask_token} ." if tokenizer.mask_token else ""
    inputs = [f"{text} {prompt}{ending}" for prompt in prompts for text in texts]

    def whole(input_ids: Tensor, attention_mask: Tensor, answers: Tensor) -> Tensor:
        return model(input_ids, attention_mask=attention_mask).logits[range(len(answers)), answers, :labels]

    tuned = AnswerOnly(model, labels)
    ways = {"plain": (whole, len(texts)), "transformers": (tuned, None), "onnx": (in_onnx(tuned), None)}
    expected = score(tokenizer, whole, inputs, len(texts))
    rates = {}
    for way, (forward, rows) in ways.items():
        work = partial(score, tokenizer, forward, inputs, rows)
        np.testing.assert_allclose(work(), expected, atol=1e-2, rtol=0, err_msg=way)
        rates[way] = len(inputs) / median(timeit.repeat(work, number=1, repeat=REPEATS))
    return rates


@torch.no_grad()
def style_rate(settings: dict[str, Any], pairs: list[tuple[str, str]]) -> float:
    """The queries a second of `generate` for each prompt and text, and of both judges' passes over its outputs."""
    task = settings["task"]
    name = settings["task_lm"]["name"]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    lm = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    content = hf.AutoModel.from_pretrained(task["content_model"], num_hidden_layers=CONTENT_LAYER)
    judge = hf.AutoModelForSequenceClassification.from_pretrained(task["judge"])
    judges = [(model, hf.AutoTokenizer.from_pretrained(model.name_or_path)) for model in (content, judge)]
    sampling = {"do_sample": True, "top_k": task["top_k"], "num_return_sequences": task["samples"] * task["groups"]}

    def query(prompt: str, text: str) -> None:
        given = tokenizer(f'{prompt} "{text}" "', return_tensors="pt")
        length = len(tokenizer(text).input_ids)
        limit = int(max(1.5 * length, length + 10))
        rows = lm.generate(**given, **sampling, max_new_tokens=limit, pad_token_id=tokenizer.eos_token_id)
        outputs = [each.partition('"')[0] for each in tokenizer.batch_decode(rows[:, given.input_ids.shape[1] :])]
        for model, own in judges:
            model(**own([text, *outputs], padding=True, truncation=True, return_tensors="pt"))

    query("Warm up", "It was cold.")
    started = time.perf_counter()
    for prompt, text in pairs:
        query(prompt, text)
    return len(pairs) / (time.perf_counter() - started)
