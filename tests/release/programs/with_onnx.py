"""Classify with the folder that `promptopt export RUN --format onnx --output onnx` wrote. It needs no torch."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

session = onnxruntime.InferenceSession("onnx/model.onnx")
labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
# The task LM's tokenizer adds the prompt. A head with an embedder has a second one, embedder_tokenizer.json.
tokenizers = {
    file.name.removesuffix("tokenizer.json"): Tokenizer.from_file(str(file)) for file in Path("onnx").glob("*.json")
}


def classify(texts):
    inputs = {}
    for prefix, tokenizer in tokenizers.items():
        encoded = tokenizer.encode_batch(texts)
        inputs[prefix + "input_ids"] = np.array([each.ids for each in encoded])
        inputs[prefix + "attention_mask"] = np.array([each.attention_mask for each in encoded])
    (probabilities,) = session.run(None, inputs)
    return [dict(zip(labels, row.tolist(), strict=True)) for row in probabilities]
