"""The predictions of an exported prompt.json that has a head, without promptopt.

It handles one text a row, and masked, T5 and entailment models. with_label_words.py is for an export without a head.
"""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.special import expit, logsumexp, softmax
from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import HashingVectorizer

export = json.loads(Path("prompt.json").read_text(encoding="utf-8"))
if export["format"] != 2 or not export.get("head") or export["chat"] or export["kind"] in ("causal", "endpoint"):
    raise SystemExit("This program needs an export of format 2, with a head over masked, T5 or entailment models.")
head = export["head"]
if not all(re.match(r"\{(?!prompt|mask)|$", reader["source_template"]) for reader in head["readers"]):
    raise SystemExit("This program needs a template that starts with the text.")
embedder = next((reader for reader in head["readers"] if reader["kind"] == "embedding"), None)


def windows(text, about):
    """A long text's first window, its last, the others, and for some heads its sentences."""
    excerpt, size = about.get("excerpt"), about.get("window")
    if excerpt and len(text) > sum(excerpt):
        text = f"{text[: excerpt[0]]} {text[-excerpt[1] :]}"
    if not size or len(text) <= size:
        return [text]
    some = f".{{{size // 2},{size - 1}}}"
    first, *others, last = re.findall(rf"(?s).{{1,{size}}}\Z|{some}[.!?。！？\n]|{some}\s|.{{{size}}}", text)
    if about.get("centroids"):
        others += re.findall(rf"(?s).{{20,{size - 2}}}?(?:[.!?]\s|[。！？\n]|\Z)|.{{1,{size}}}", text)
    return list(dict.fromkeys(filter(None, map(str.strip, [first, last, *others])))) or [""]


@cache
def load(name, revision, auto_class):
    """A model and its tokenizer, in which `</s>` in a text stays text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, split_special_tokens=True)
    return getattr(transformers, auto_class).from_pretrained(name, revision=revision, dtype=torch.float32), tokenizer


def model_of(reader, auto_class):
    if reader["name"]:
        return load(reader["name"], reader["revision"], auto_class)
    return load(export["task_lm"], export["revision"], auto_class)


def tokens(reader, tokenizer, text):
    """The ids before the answer, and those after it. A text that is too long for the model loses its end."""
    template = reader["source_template"]
    if not reader["prompt"]:
        template = re.sub(r" ?\{prompt\} ?", " ", template).strip()

    def ids(part):
        filled = re.sub(r"\{\w+\}", lambda slot: reader["prompt"] if slot[0] == "{prompt}" else text, part)
        return tokenizer.encode(filled.rstrip(), add_special_tokens=False)

    before, after = map(ids, template.split("{mask}"))
    end = len(ids("{text}"))
    added = tokenizer.num_special_tokens_to_add() + (reader["kind"] == "state")
    excess = max(0, len(before) + len(after) + added - reader["max_length"])
    return before[: end - excess] + before[end:], after


def last_layer_input(model, **inputs):
    seen = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda layer, given: seen.append(given[0])):
        output = model(**{key: torch.tensor([ids]) for key, ids in inputs.items()})
    return seen[0][0].numpy(), output


def unit(vector):
    return vector / np.linalg.norm(vector)


@cache
def sentence_model():
    options = {"revision": embedder["revision"], "processor_kwargs": {"split_special_tokens": True}}
    model = SentenceTransformer(embedder["name"], device="cpu", model_kwargs={"dtype": torch.float32}, **options)
    model.max_seq_length = embedder["max_length"]
    return model


def embedding(reader, text):
    return unit(sentence_model().encode(text, prompt=reader["prompt"]))


def state(reader, text):
    model, tokenizer = model_of(reader, "AutoModelForMaskedLM")
    before, after = tokens(reader, tokenizer, text)
    ids = [tokenizer.cls_token_id, *before, tokenizer.mask_token_id, *after, tokenizer.sep_token_id]
    return last_layer_input(model, input_ids=ids)[0][1 + len(before)]


def encoder_decoder(reader, text):
    model, tokenizer = model_of(reader, "AutoModelForSeq2SeqLM")
    ids = [*tokens(reader, tokenizer, text)[0], tokenizer.eos_token_id]
    states, output = last_layer_input(model, input_ids=ids, decoder_input_ids=[model.config.decoder_start_token_id])
    return np.append(unit(states[0]), unit(output.encoder_last_hidden_state[0].mean(0).numpy()))


def entailment(reader, text):
    model, tokenizer = model_of(reader, "AutoModelForSequenceClassification")
    hypotheses = [f"{reader['prompt']} {claim.strip().rstrip('.')}.".strip() for claim in reader["claims"]]
    options = {"padding": True, "truncation": "only_first", "max_length": reader["max_length"]}
    types = getattr(model.config, "type_vocab_size", 0) > 1
    given = tokenizer([text] * len(hypotheses), hypotheses, return_token_type_ids=types, **options)
    logits = model(**given.convert_to_tensors("pt")).logits.numpy()
    index = next(i for i, name in model.config.id2label.items() if name.lower().startswith("entail"))
    log_odds = logits[:, index] - logsumexp(np.delete(logits, index, 1), 1)
    if reader["shortlist"]:
        likeness = np.array([embedding(embedder, text) @ embedding(embedder, claim) for claim in reader["claims"]])
        log_odds[likeness < np.sort(likeness)[-reader["shortlist"]]] = -8
    return log_odds


def ngrams(reader, text):
    options = {"analyzer": "char_wb", "ngram_range": (3, 4), "n_features": 4096, "alternate_sign": False}
    return HashingVectorizer(binary=True, **options).transform([text[:2000]]).toarray()[0]


FEATURES = {each.__name__: each for each in (embedding, state, encoder_decoder, entailment, ngrams)}


@torch.no_grad()
def classify(text):
    """Each label's probability."""
    parts = windows(text, head)
    weights = np.ones(len(parts))
    if head["centroids"]:
        weights = softmax([max(head["centroids"] @ embedding(embedder, part)) for part in parts])
    scores = np.array(head["bias"])
    exits = list(head.get("exits", []))
    read = np.empty(0)
    for reader in head["readers"]:
        most = None if reader["kind"] in ("embedding", "ngrams") else head["lm_windows"]
        kept = np.argsort(-weights, kind="stable")[:most]
        features = np.average([FEATURES[reader["kind"]](reader, parts[index]) for index in kept], 0, weights[kept])
        scores += reader["weights"] @ features
        read = np.append(read, features)
        while exits and (matrix := np.hstack(exits[0]["weights"])).shape[1] <= len(read):
            early = exits.pop(0)
            estimate = softmax(matrix @ read[: matrix.shape[1]] + early["bias"])
            if estimate.max() >= early["threshold"]:
                return dict(zip(export["labels"], estimate.tolist(), strict=True))
    probabilities = expit(scores) if export.get("thresholds") else softmax(scores)
    return dict(zip(export["labels"], probabilities.tolist(), strict=True))


if __name__ == "__main__":
    print(classify("I was charged twice this month"))
