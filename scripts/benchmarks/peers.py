"""Other ways to score the same pairs: as the paper's code does, and two carefully tuned ones."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from promptopt.data.examples import Splits
from promptopt.models.fast import by_tokens

# Takes the inputs as strings, in one list for each prompt, and returns [pairs, labels] of logits.
Scoring = Callable[[list[list[str]]], np.ndarray]
BATCH_TOKENS = 1536


def random_prompts(lm: Any, count: int, length: int) -> list[str]:
    """No two share a start for the trie to exploit."""
    drawn = random.Random(0).sample(lm.whole_words(), count * length)
    return ["".join(drawn[i::count]).strip() for i in range(count)]


def texts(template: Any, tokenizer: Any, prompts: list[str], splits: Splits) -> list[list[str]]:
    """For each prompt, the training inputs as strings."""
    templates = [template.text(prompt).replace("{mask}", tokenizer.mask_token or "") for prompt in prompts]
    return [[t.removesuffix(" ").replace("{text}", e.fields["text"]) for e in splits.train] for t in templates]


def label_ids(task: Any) -> list[int]:
    return [token for (token,) in task.lm.encoder.words([synonyms[0] for synonyms in task.words.values()])]


def answer_positions(tokenizer: Any, batch: Any) -> Tensor:
    if tokenizer.mask_token_id is None:
        return batch["attention_mask"].sum(1) - 1
    return (batch["input_ids"] == tokenizer.mask_token_id).int().argmax(1)


def plain(model: Any, tokenizer: Any, label_ids: list[int]) -> Scoring:
    """One padded forward a prompt, with logits for the whole vocabulary at every position."""

    def one_prompt(texts: list[str]) -> np.ndarray:
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        logits = model(**batch, use_cache=False).logits
        return logits[range(len(texts)), answer_positions(tokenizer, batch)][:, label_ids].cpu().numpy()

    return lambda groups: np.concatenate([one_prompt(texts) for texts in groups])


class AnswerOnly(torch.nn.Module):
    """The model with its head at the answer only, and for the label words only."""

    def __init__(self, model: Any, label_ids: list[int]) -> None:
        super().__init__()
        self.base, head, output = model.base_model, model.lm_head, model.get_output_embeddings()
        layers = [] if head is output else [head.dense, torch.nn.GELU(), head.layer_norm]
        self.head = torch.nn.Sequential(*layers)
        self.weight = output.weight[label_ids]
        self.bias = None if output.bias is None else output.bias[label_ids]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, answers: Tensor) -> Tensor:
        hidden = self.base(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state
        at_answer = hidden.gather(1, answers[:, None, None].expand(-1, 1, hidden.shape[-1]))[:, 0]
        return torch.nn.functional.linear(self.head(at_answer), self.weight, self.bias)


def length_sorted(tokenizer: Any, forward: Callable[..., Any]) -> Scoring:
    def score(groups: list[list[str]]) -> np.ndarray:
        ids = tokenizer([text for texts in groups for text in texts]).input_ids
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
        found = []
        for rows in by_tokens(order, lambda i: len(ids[i]), BATCH_TOKENS):
            batch = tokenizer.pad({"input_ids": [ids[i] for i in rows]}, return_tensors="pt")
            logits = forward(batch["input_ids"], batch["attention_mask"], answer_positions(tokenizer, batch))
            found.append(np.asarray(logits))
        return np.concatenate(found)[np.argsort(order)]

    return score


def onnx_forward(module: AnswerOnly) -> Callable[..., Any]:
    import onnxruntime

    ids = torch.full((3, 11), 100)
    mask = (torch.arange(11) < torch.tensor([[11], [9], [7]])).long()
    rows, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = ({0: rows, 1: length}, {0: rows, 1: length}, {0: rows})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(module.eval(), (ids, mask, mask.sum(1) - 1), path, dynamic_shapes=shapes, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
