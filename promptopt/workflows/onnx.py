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
from torch import Tensor, nn

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError, require
from promptopt.heads.head import Head
from promptopt.heads.readers import UNJUDGED, EmbeddingReader, EntailmentReader, Reader, StateReader
from promptopt.models.onnx import EmbeddingGraph, EntailmentGraph, Graph, Render, StateGraph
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

# The input of a head that says whether the rows are the windows of one text. It may be left out.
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
    rows = [Example({slot: text}, "") for text in int8_texts or PROBES]
    if isinstance(predictor, HeadClassifier):
        rows = [predictor.head.windows.of(row)[0] for row in rows]
    texts = [row.fields[slot] for row in rows]
    wanted = np.array([list(answer.probabilities.values()) for answer in predictor.predict(rows)])
    if isinstance(predictor, HeadClassifier):
        for model in predictor.head.models:
            model.close()
        graph: ClassifierGraph = HeadGraph(predictor.head, export.task_lm)
    else:
        graph = WordGraph(export, Prompt(export.prompt, predictor.prompt.template), saved.lm)
    tokenizers = {prefix: part.tokenizer for prefix, part in graph.parts.items()}
    about = {"format": FORMAT, "labels": export.labels}
    if head := export.head:
        about |= {"excerpt": head.excerpt, "window": head.window, "sentences": head.centroids is not None}
    _save(graph.eval(), tokenizers, about, file)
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


def _save(
    graph: "ClassifierGraph", tokenizers: Mapping[str, Tokenizer], about: Mapping[str, object], file: Path
) -> None:
    from onnxscript import ir

    example = _inputs(tokenizers, PROBES[:2])
    shapes: list[object] = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * len(example)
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


class ClassifierGraph(nn.Module):
    """`parts` are its readers' graphs, by the prefix of their inputs and of their tokenizer's file."""

    def __init__(self, parts: dict[str, Graph], weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.parts = parts
        self.graphs = nn.ModuleList(parts.values())
        self._weights = weights.float()
        self._bias = bias.float()

    def probabilities(self, features: list[Tensor]) -> Tensor:
        return (torch.cat(features, 1) @ self._weights.T + self._bias).softmax(1)

    def features(self, given: tuple[Tensor, ...]) -> list[Tensor]:
        return [graph(*given[2 * index : 2 * index + 2]) for index, graph in enumerate(self.graphs)]


class HeadGraph(ClassifierGraph):
    """This is a head over any readers. Its last input says whether the rows are the windows of one text."""

    def __init__(self, head: Head, task_lm: str) -> None:
        parts: dict[str, Graph] = {}
        # For a reader that judges only some labels: its embedder's place, the claims' embeddings, and how many.
        self._shortlists: dict[int, tuple[int, Tensor, int]] = {}
        for index, reader in enumerate(head.readers):
            assert reader.model is not None
            prefix = "embedder_" if reader.kind == "embedding" else "" if reader.model.name == task_lm else None
            parts[f"reader{index}_" if prefix is None or prefix in parts else prefix] = _graph(reader)
            if isinstance(reader, EntailmentReader) and reader.shortlist and (embedder := reader.embedder):
                claims = torch.tensor(embedder.model.embed(reader.claims))
                self._shortlists[index] = head.readers.index(embedder), claims, reader.shortlist
        super().__init__(parts, torch.cat([torch.tensor(each) for each in head.weights], 1), torch.tensor(head.bias))
        self._head = head

    def forward(self, *given: Tensor) -> Tensor:
        features = self.features(given)
        for index, (embedder, claims, count) in self._shortlists.items():
            likeness = features[embedder] @ claims.T
            features[index] = features[index].masked_fill(likeness < likeness.topk(count).values[:, -1:], UNJUDGED)
        windows = self._head.windows
        weights = torch.ones_like(features[0][:, 0])
        if windows.embedder and windows.centroids is not None:
            embeddings = features[self._head.readers.index(windows.embedder)]
            weights = (embeddings @ torch.tensor(windows.centroids).float().T).amax(1).softmax(0)
        # Of two windows with the same weight, the earlier ranks first.
        places = torch.arange(weights.shape[0])
        ranks = ((weights > weights[:, None]) | ((weights == weights[:, None]) & (places < places[:, None]))).sum(1)
        for index, reader in enumerate(self._head.readers):
            most = None if reader.kind == "embedding" else windows.lm_windows
            own = weights if most is None else weights * (ranks < most)
            features[index] = torch.where(given[-1], (own / own.sum())[None] @ features[index], features[index])
        found = self.probabilities(features)
        # Every reader has run, so the exits save no time here. They make the answers those of `predict`.
        for each in reversed(self._head.exits):
            matrix = torch.tensor(each.weights).float()
            scores = torch.cat(features, 1)[:, : matrix.shape[1]] @ matrix.T + torch.tensor(each.bias).float()
            found = torch.where(scores.softmax(1).amax(1, True) >= each.threshold, scores.softmax(1), found)
        return found


class WordGraph(ClassifierGraph):
    """This is the task LM with its label words."""

    def __init__(self, export: Export, prompt: Prompt, lm: Any) -> None:
        words = [word for label in export.labels for word in export.words[label]]
        offsets = torch.tensor([(export.offsets or {}).get(x, 0.0) for x in export.labels for _ in export.words[x]])
        graph: Graph
        if lm.can.entails:
            graph = EntailmentGraph(lm, _render(prompt), words)
            weights = torch.eye(len(words))
            bias = torch.zeros(len(words))
        elif long := [word for word in words if lm.token_count(word) > 1]:
            raise UserError(f"--format onnx needs a head, or label words of one token, and {long[0]!r} has several.")
        else:
            graph = state = StateGraph(lm, _render(prompt))
            weights, bias = state.output_rows([lm.word_key(word)[0] for word in words])
        super().__init__({"": graph}, weights, bias + offsets)
        self._sizes = [len(export.words[label]) for label in export.labels]

    def forward(self, *given: Tensor) -> Tensor:
        by_word = self.probabilities(self.features(given))
        return torch.stack([each.sum(1) for each in by_word.split(self._sizes, 1)], 1)


def _graph(reader: Reader) -> Graph:
    if isinstance(reader, EmbeddingReader):
        return EmbeddingGraph(reader.model)
    assert isinstance(reader, StateReader)
    if isinstance(reader, EntailmentReader):
        return EntailmentGraph(reader.model, _render(reader.prompt), reader.claims)
    return StateGraph(reader.model, _render(reader.prompt), reader.kind == "encoder_decoder")


def _render(prompt: Prompt) -> Render:
    return lambda text: prompt.render(Example({prompt.template.slots[0]: text}, ""))
