"""The predictions of an exported prompt.json without a head, for a masked or causal model, with transformers alone."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

export = json.loads(Path("prompt.json").read_text(encoding="utf-8"))
if export["format"] != 2 or not export["words"] or export["chat"] or export["kind"] not in ("masked", "causal"):
    raise SystemExit("This program needs an export of format 2, with label words for a masked or causal model.")
masked = export["kind"] == "masked"
name, revision = export["task_lm"], export["revision"]
tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
auto_model = AutoModelForMaskedLM if masked else AutoModelForCausalLM
model = auto_model.from_pretrained(name, revision=revision, dtype=torch.float32).eval()


def tokens(part, text="", strip=False):
    """(id, whether it belongs to the text) for a part of the template. `<mask>` in a text stays text."""
    start = part.find("{text}")
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
    filled = part.replace("{text}", text)
    found = tokenizer(filled.rstrip() if strip else filled, **options)
    ends = [end for _, end in found.offset_mapping]
    return [(i, 0 <= start < end <= start + len(text)) for i, end in zip(found.input_ids, ends, strict=True)]


def encode(text):
    """The input's ids and the answer's position. An over-long text loses its last tokens."""
    before, after = export["template"].split("{mask}")
    before = tokens(before.removesuffix(" "), text, strip=masked)  # a mask swallows the space before it
    if masked:
        first, mask, last = tokenizer(tokenizer.mask_token).input_ids
        row = [(first, False), *before, (mask, False), *tokens(after, text), (last, False)]
    else:
        row = [(i, False) for i in tokenizer("").input_ids] + before
    own = [at for at, (_, in_text) in enumerate(row) if in_text]
    cut = set(own[::-1][: max(0, len(row) - export["max_length"])])
    ids = [i for at, (i, _) in enumerate(row) if at not in cut]
    return ids, ids.index(mask) if masked else len(ids) - 1


@torch.no_grad()
def classify(text):
    ids, at = encode(text)
    passes = {}

    def score(word):
        """A word's mean log-probability, read at one mask for each token, or after its own first tokens."""
        wanted = [i for i, _ in tokens(word)]
        extra = (ids[at],) * (len(wanted) - 1) if masked else tuple(wanted[:-1])
        if extra not in passes:
            logits = model(torch.tensor([[*ids[: at + 1], *extra, *ids[at + 1 :]]])).logits
            passes[extra] = logits[0, at : at + len(wanted)].log_softmax(-1)
        return passes[extra][range(len(wanted)), wanted].mean()

    labels, offsets = export["labels"], export.get("offsets") or {}
    scores = [torch.stack([score(w) for w in export["words"][k]]).logsumexp(0) + offsets.get(k, 0) for k in labels]
    return dict(zip(labels, torch.stack(scores).softmax(0).tolist(), strict=True))


print(classify("I was charged twice this month"))
