"""Both readings of an exported prompt.json, with transformers and NumPy alone. The task LM is a masked model."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

export = json.loads(Path("prompt.json").read_text(encoding="utf-8"))
tokenizer = AutoTokenizer.from_pretrained(export["task_lm"], revision=export["revision"])
model = AutoModelForMaskedLM.from_pretrained(export["task_lm"], revision=export["revision"], dtype=torch.float32)
head = export["head"]
if named := head.get("embedder"):
    embedder_tokenizer = AutoTokenizer.from_pretrained(named["name"], revision=named["revision"])
    embedder = AutoModel.from_pretrained(named["name"], revision=named["revision"])


@torch.no_grad()
def at_the_answer(text):
    """The input and the output of the model's last layer, at the mask."""
    given = tokenizer(export["template"].replace("{mask}", tokenizer.mask_token).replace("{text}", text))
    mask, seen = given.input_ids.index(tokenizer.mask_token_id), []
    with model.get_output_embeddings().register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])):
        logits = model(torch.tensor([given.input_ids])).logits
    return seen[0][0, mask].numpy(), logits[0, mask].numpy()


def probabilities(scores):
    return dict(zip(export["labels"], np.exp(scores - np.logaddexp.reduce(scores)).tolist(), strict=True))


def with_words(text):
    """The plain prompt. Each of its label words is one token."""
    _, logits = at_the_answer(text)
    scores = []
    for label in export["labels"]:
        tokens = [tokenizer.encode(word, add_special_tokens=False)[0] for word in export["words"][label]]
        scores.append(np.logaddexp.reduce(logits[tokens]) + export["offsets"][label])
    return probabilities(np.array(scores))


@torch.no_grad()
def with_head(text):
    """The fitted head, which is what `promptopt predict` uses."""
    state, _ = at_the_answer(text)
    scores = np.array(head["weights"]) @ state + head["bias"]
    if named:
        tokens = embedder_tokenizer.encode(text, truncation=True, max_length=named["max_length"])
        embedding = embedder(torch.tensor([tokens])).last_hidden_state[0].mean(0).numpy()
        scores += np.array(named["weights"]) @ embedding / np.linalg.norm(embedding)
    return probabilities(scores)
