"""`export --format onnx`: writing a classifier's graph and tokenizers, and checking them against `predict`."""

import gc
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt
from promptopt.runs.formatting import percent
from promptopt.runs.migrate import FORMAT
from promptopt.tasks.base import OnnxRequest
from promptopt.tasks.classification.fitted.classifier import HeadClassifier
from promptopt.tasks.classification.onnx_graph import ClassifierGraph, HeadGraph, WordGraph

log = logging.getLogger(__name__)

# The input of a head that says whether the rows are the windows of one text. It may be left out.
ONE_TEXT = "one_text"
# The file must give these the probabilities that `predict` does.
PROBES = ["Rain.", "The last train left before we had found the right platform, so we walked home.", "Why not </s>?"]
TOLERANCE = 2e-3
# In int8, it must give this share of the run's rows the same label.
AGREEMENT = 0.97
# One file holds at most 2 GB. Larger weights go into model.onnx.data beside it.
LARGEST_FILE = 1.9e9


def write_onnx(request: OnnxRequest, folder: Path) -> None:
    export, predictor, file = request.export, request.predictor, folder / "model.onnx"
    texts = request.int8_texts or PROBES
    if isinstance(predictor, HeadClassifier):
        slot = predictor.prompt.template.slots[0]
        texts = [predictor.head.windows.of(Example({slot: text}, ""))[0].fields[slot] for text in texts]
    wanted = _predicted(predictor, texts)
    if isinstance(predictor, HeadClassifier):
        predictor.head.close()
        graph: ClassifierGraph = HeadGraph(predictor.head, export.task_lm)
    else:
        graph = WordGraph(export, Prompt(export.prompt, predictor.prompt.template), request.lm)
    tokenizers = {prefix: part.tokenizer for prefix, part in graph.parts.items()}
    about = {"format": FORMAT, "labels": export.labels}
    if head := export.head:
        about |= {"excerpt": head.excerpt, "window": head.window, "sentences": head.centroids is not None}
    _save(graph.eval(), tokenizers, about, file)
    del graph
    gc.collect()
    if request.int8_texts:
        _quantise(file)
    for prefix, tokenizer in tokenizers.items():
        tokenizer.save(str(folder / f"{prefix}tokenizer.json"))
    found = _run(file, tokenizers, texts)
    if not request.int8_texts:
        if not (gap := np.abs(found - wanted).max()) < TOLERANCE:
            raise RunError(f"In ONNX, this model's probabilities are off by {gap:.2g}, so nothing was written.")
        return
    share = np.mean(found.argmax(1) == wanted.argmax(1))
    agrees = f"In int8, {percent(share)}% of {len(texts):,} of the run's rows keep their prediction"
    if share < AGREEMENT:
        raise RunError(f"{agrees}. That is under {percent(AGREEMENT)}%, so nothing was written. Leave out --int8.")
    log.info("%s.", agrees)


def _predicted(predictor: Predictor, texts: Sequence[str]) -> np.ndarray:
    rows = [Example({predictor.prompt.template.slots[0]: text}, "") for text in texts]
    return np.array([list(answer.probabilities.values()) for answer in predictor.predict(rows)])


def _inputs(tokenizers: Mapping[str, Tokenizer], texts: Sequence[str]) -> dict[str, np.ndarray]:
    return {
        prefix + name: np.array([getattr(each, field) for each in tokenizer.encode_batch(list(texts))])
        for prefix, tokenizer in tokenizers.items()
        for name, field in (("input_ids", "ids"), ("attention_mask", "attention_mask"))
    }


def _save(graph: ClassifierGraph, tokenizers: Mapping[str, Tokenizer], about: Mapping[str, object], file: Path) -> None:
    from onnxscript import ir

    example, free = _inputs(tokenizers, PROBES[:2]), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    shapes: list[object] = [free] * len(example)
    if isinstance(graph, HeadGraph):
        example[ONE_TEXT] = np.array(False)
        shapes.append(None)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                graph,
                tuple(map(torch.tensor, example.values())),
                input_names=list(example),
                output_names=["probabilities"],
                dynamic_shapes=(tuple(shapes),),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError("torch cannot express one of this run's models in ONNX. Use --format json.") from error
    assert program is not None
    if isinstance(graph, HeadGraph):
        program.model.graph.inputs[-1].const_value = ir.tensor(example[ONE_TEXT], name=ONE_TEXT)
        program.model.graph.register_initializer(program.model.graph.inputs[-1])
    program.model.metadata_props.update({key: json.dumps(value) for key, value in about.items()})
    program.save(file, external_data=sum(each.nbytes for each in graph.parameters()) > LARGEST_FILE)


def _quantise(file: Path) -> None:
    """The weights of the products become 8-bit integers, with a scale for each block of them."""
    import onnx

    # This import would set up the root logger, which then prints each of our messages a second time.
    with mock.patch("logging.basicConfig"):
        from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.ERROR)
    config = DefaultWeightOnlyQuantConfig(block_size=128, is_symmetric=True, accuracy_level=4, bits=8)
    quantiser = MatMulNBitsQuantizer(onnx.load(file), bits=8, algo_config=config)
    quantiser.process()
    for old in file.parent.iterdir():
        old.unlink()
    onnx.save(quantiser.model.model, file)


def _run(file: Path, tokenizers: Mapping[str, Tokenizer], texts: Sequence[str]) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    batches = (texts[start : start + 8] for start in range(0, len(texts), 8))
    return np.concatenate([session.run(None, _inputs(tokenizers, batch))[0] for batch in batches])
