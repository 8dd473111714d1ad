"""For gpu.py: scoring as the paper's code does it."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from promptopt.data.examples import Splits

# Takes the inputs as strings, in one list for each prompt, and returns [pairs, labels] of logits.
Scoring = Callable[[list[list[str]]], np.ndarray]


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
