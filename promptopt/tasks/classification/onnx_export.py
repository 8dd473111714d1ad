"""`export --format onnx`: a classifier as one graph from token ids to probabilities, with its tokenizers."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError
from promptopt.models.embedder import find_embedder
from promptopt.models.local.loading import plan_model
from promptopt.models.onnx_graphs import EmbeddingGraph, StateGraph
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt
from promptopt.prompts.template import Template
from promptopt.runs.export import Export

FORMAT = 1
# The file must give these the probabilities that `predict` does.
PROBES = ["Rain.", "The last train left before we had found the right platform, so we walked home.", "Why not </s>?"]
TOLERANCE = 2e-3


class ClassifierGraph(nn.Module):
    """The task LM and any embedder, with the head or with the label words."""

    def __init__(self, export: Export, prompt: Prompt) -> None:
        super().__init__()
        plan, head, (slot,) = (
            plan_model(export.task_lm, export.revision, export.chat),
            export.head,
            prompt.template.slots,
        )
        words = [word for label in export.labels for word in export.words[label]]
        if not head and (long := [word for word in words if len(plan.encoder.word(word)) > 1]):
            raise UserError(f"--format onnx needs a head, or label words of one token, and {long[0]!r} has several.")
        self.state = StateGraph(plan, lambda text: prompt.render(Example({slot: text}, "")), export.max_length)
        self.embedding, self._sizes = None, [] if head else [len(export.words[label]) for label in export.labels]
        if head:
            weights, self._bias = torch.tensor(head.weights), torch.tensor(head.bias)
            if named := head.embedder:
                self.embedding = EmbeddingGraph(find_embedder(named.name, named.revision), named.max_length)
                weights = torch.cat([weights, torch.tensor(named.weights)], 1)
        else:
            weights, bias = self.state.output_rows([plan.encoder.word(word)[0] for word in words])
            offsets = [(export.offsets or {}).get(label, 0.0) for label in export.labels for _ in export.words[label]]
            self._bias = bias + torch.tensor(offsets)
        self._weights = weights

    def forward(self, *given: Tensor) -> Tensor:
        features = self.state(*given[:2])
        if self.embedding:
            features = torch.cat([features, self.embedding(*given[2:])], 1)
        shares = (features @ self._weights.T + self._bias).softmax(1)
        return torch.stack([each.sum(1) for each in shares.split(self._sizes, 1)], 1) if self._sizes else shares


def write_onnx(export: Export, predictor: Predictor, folder: Path) -> None:
    """`predictor` is what the file is checked against."""
    import onnxruntime

    prompt = Prompt(export.prompt, Template.unchecked(export.source_template))
    graph = ClassifierGraph(export, prompt).eval()
    parts = {"": graph.state} | ({"embedder_": graph.embedding} if graph.embedding else {})

    def inputs(texts: list[str]) -> dict[str, Tensor]:
        return {
            prefix + name: torch.tensor([getattr(each, field) for each in part.tokenizer.encode_batch(texts)])
            for prefix, part in parts.items()
            for name, field in (("input_ids", "ids"), ("attention_mask", "attention_mask"))
        }

    example, free = inputs(PROBES[:2]), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                graph,
                tuple(example.values()),
                input_names=list(example),
                output_names=["probabilities"],
                dynamic_shapes=((free,) * len(example),),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"torch cannot express {export.task_lm} in ONNX. Use --format json.") from error
    assert program is not None
    program.model.metadata_props.update({"format": str(FORMAT), "labels": json.dumps(export.labels)})
    program.save(folder / "model.onnx", external_data=False)
    for prefix, part in parts.items():
        part.tokenizer.save(str(folder / f"{prefix}tokenizer.json"))

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {name: each.numpy() for name, each in inputs(PROBES).items()})
    rows = predictor.predict([Example({prompt.template.slots[0]: text}, "") for text in PROBES])
    gap = np.abs(found - [[row[f"p_{label}"] for label in export.labels] for row in rows]).max()
    if not gap < TOLERANCE:
        raise RunError(f"In ONNX, this model's probabilities are off by {gap:.2g}, so nothing was written.")
