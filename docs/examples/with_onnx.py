"""Classify with the folder that `promptopt export RUN --format onnx --output onnx` wrote. It needs no torch."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

onnxruntime.set_default_logger_severity(3)  # It would warn that the input `one_text` has a default.
session = onnxruntime.InferenceSession("onnx/model.onnx")
about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
# Each model has a tokenizer that adds its prompt.
tokenizers = {
    file.name.removesuffix("tokenizer.json"): Tokenizer.from_file(str(file)) for file in Path("onnx").glob("*.json")
}


def windows(text, about):
    """A long text's first window, its last, the others, and for some heads its sentences."""
    excerpt, size = about.get("excerpt"), about.get("window")
    if excerpt and len(text) > sum(excerpt):
        text = f"{text[: excerpt[0]]} {text[-excerpt[1] :]}"
    if not size or len(text) <= size:
        return [text]
    some = f".{{{size // 2},{size - 1}}}"
    first, *others, last = re.findall(rf"(?s).{{1,{size}}}\Z|{some}[.!?。！？\n]|{some}\s|.{{{size}}}", text)
    if about.get("sentences"):
        others += re.findall(rf"(?s).{{20,{size - 2}}}?(?:[.!?]\s|[。！？\n]|\Z)|.{{1,{size}}}", text)
    return list(dict.fromkeys(filter(None, map(str.strip, [first, last, *others])))) or [""]


def run(texts, **inputs):
    for prefix, tokenizer in tokenizers.items():
        encoded = tokenizer.encode_batch(texts)
        inputs[prefix + "input_ids"] = np.array([each.ids for each in encoded])
        inputs[prefix + "attention_mask"] = np.array([each.attention_mask for each in encoded])
    return session.run(None, inputs)[0]


def classify(texts):
    """The short texts share a batch, and the windows of each long one have their own."""
    parts = [windows(text.strip(), about) for text in texts]
    short = [own[0] for own in parts if len(own) == 1]
    batch = iter(run(short) if short else ())
    found = [next(batch) if len(own) == 1 else run(own, one_text=np.array(True))[0] for own in parts]
    return [dict(zip(about["labels"], row.tolist(), strict=True)) for row in found]
