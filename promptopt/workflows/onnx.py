"""`export --format onnx` writes a classifier as one graph with its tokenizers, and checks them against `predict`."""

import gc
import json
import logging
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError, require
from promptopt.heads.graph import HeadGraph
from promptopt.heads.head import Head
from promptopt.heads.readers import EntailmentReader, StateReader
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import percent
from promptopt.runs.loading import read_export
from promptopt.runs.migrate import FORMAT
from promptopt.runs.storage import writing
from promptopt.tasks.classifiers import HeadClassifier
from promptopt.workflows.inference import SavedPredictor
from promptopt.workflows.splits import stored_splits

log = logging.getLogger(__name__)

# This input says whether the rows are the windows of one text. It may be left out.
ONE_TEXT = "one_text"
# The file must give these the probabilities that `predict` does.
PROBES = ["Rain.", "The last train left before we had found the right platform, so we walked home.", "Why not </s>?"]
TOLERANCE = 2e-3
# In int8, it must give this fraction of the run's first rows the same label.
AGREEMENT = 0.97
CHECKED_ROWS = 200
# One file holds at most 2 GB. Larger weights go into model.onnx.data beside it.
LARGEST_FILE = 1.9e9


def export_onnx(path: Path, output: Path | None, int8: bool) -> Path:
    """The folder is written whole, or not at all."""
    export = read_export(path)
    output = output or (path / "onnx" if path.is_dir() else path.with_suffix(""))
    for package in ("onnxscript", "onnxruntime"):
        require(package, "--format onnx", "onnx")
    slots = [part for part in Template.unchecked(export.source_template).parts if part.is_slot]
    if export.task != "classify" or len(slots) != 3 or export.reply or export.endpoint or export.conversation:
        raise UserError(
            "--format onnx is for one label and one text a row, read from a local model with a head or label words. "
            "Use --format json."
        )
    if int8 and not path.is_dir():
        raise UserError("--int8 is checked on the run's own rows, so it needs the run's folder.")
    if output.exists():
        raise UserError(f"{output} already exists, and export never overwrites anything. Give --output another name.")
    texts = []
    if int8:
        splits = stored_splits(RunFolder(path))
        rows = [*splits.test, *splits.unlabelled, *splits.dev, *splits.train][:CHECKED_ROWS]
        texts = sorted((text for row in rows for text in row.fields.values()), key=len)
    # The graph is checked against the exact readers.
    if head := export.head:
        readers = [reader.model_copy(update={"precision": "fp32"}) for reader in head.readers]
        export = export.model_copy(update={"head": head.model_copy(update={"readers": readers})})
    saved = SavedPredictor(path, export, "cpu", None)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            (partial := Path(scratch, "onnx")).mkdir()
            _write(saved, texts, partial)
            partial.rename(output)
    return output


def _write(saved: SavedPredictor, int8_texts: Sequence[str], folder: Path) -> None:
    export = saved.export
    predictor = saved.predictor
    file = folder / "model.onnx"
    (slot,) = export.slots
    head = predictor.head if isinstance(predictor, HeadClassifier) else _as_head(export, saved.lm)
    rows = [head.windows.of(Example({slot: text}, ""))[0] for text in int8_texts or PROBES]
    texts = [row.fields[slot] for row in rows]
    wanted = np.array([list(answer.probabilities.values()) for answer in predictor.predict(rows)])
    for model in head.models:
        model.close()
    graph = HeadGraph(head, export.task_lm, [len(export.words.get(label, [label])) for label in export.labels])
    tokenizers = graph.tokenizers
    about = {"format": FORMAT, "labels": export.labels, "excerpt": head.windows.excerpt, "window": head.windows.size}
    _save(graph.eval(), about | {"sentences": head.windows.centroids is not None}, file)
    del graph
    gc.collect()
    if int8_texts:
        _quantise(file)
    for prefix, tokenizer in tokenizers.items():
        tokenizer.save(str(folder / f"{prefix}tokenizer.json"))
    found = _run(file, tokenizers, texts)
    if not int8_texts:
        if not (gap := np.abs(found - wanted).max()) < TOLERANCE:
            raise RunError(f"In ONNX, this model's probabilities are off by {gap:.2g}, so nothing was written.")
        return
    share = np.mean(found.argmax(1) == wanted.argmax(1))
    agrees = f"In int8, {percent(share)}% of {len(texts):,} of the run's rows keep their prediction"
    if share < AGREEMENT:
        raise RunError(f"{agrees}. That is under {percent(AGREEMENT)}%, so nothing was written. Leave out --int8.")
    log.info("%s.", agrees)


def _inputs(tokenizers: Mapping[str, Tokenizer], texts: Sequence[str]) -> dict[str, np.ndarray]:
    return {
        prefix + name: np.array([getattr(each, field) for each in tokenizer.encode_batch(list(texts))])
        for prefix, tokenizer in tokenizers.items()
        for name, field in (("input_ids", "ids"), ("attention_mask", "attention_mask"))
    }


def _save(graph: HeadGraph, about: Mapping[str, object], file: Path) -> None:
    from onnxscript import ir

    example = _inputs(graph.tokenizers, PROBES[:2])
    shapes = [*[dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * len(example), None]
    example[ONE_TEXT] = np.array(False)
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


def _as_head(export: Export, lm: Any) -> Head:
    """Label words are a head over the task LM, with a score for each word."""
    prompt = Prompt(export.prompt, Template.unchecked(export.source_template))
    words = [word for label in export.labels for word in export.words[label]]
    offsets = np.array([(export.offsets or {}).get(x, 0.0) for x in export.labels for _ in export.words[x]])
    if lm.can.entails:
        return Head([EntailmentReader(lm, prompt, tuple(words))], [np.eye(len(words))], offsets)
    if long := [word for word in words if lm.token_count(word) > 1]:
        raise UserError(f"--format onnx needs a head, or label words of one token, and {long[0]!r} has several.")
    outputs = lm.output_rows(words)
    return Head([StateReader(lm, prompt)], [outputs[:, :-1]], outputs[:, -1] + offsets)
