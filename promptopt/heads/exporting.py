"""A head as the `head` of an export, and back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from promptopt.heads.frozen import FrozenEmbedder, FrozenLM
from promptopt.heads.head import Head
from promptopt.heads.panel import Panel
from promptopt.heads.plan import plan_reader
from promptopt.heads.readers import (
    EmbeddingReader,
    EncoderDecoderReader,
    EntailmentReader,
    NgramReader,
    Reader,
    StateReader,
)
from promptopt.heads.windows import Windows
from promptopt.models.embedder import plan_embedder
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.export import Export, ReaderExport
from promptopt.settings import TaskLMSettings

# The readers of a saved head have no settings of their own to take from.
_READER = TaskLMSettings(name="", revision=None, max_length=16, precision="fp32", batch_tokens=None, prefix_cache_mb=0)


def head_fields(head: Head, lm: FrozenLM, labels: Sequence[str]) -> dict[str, Any]:
    """Return the fields of a `HeadExport` that the head itself decides."""
    return {
        "labels": labels,
        "kinds": [reader.kind for reader in head.readers],
        "readers": [_reader_export(*each, lm) for each in zip(head.readers, head.weights, strict=True)],
        "bias": _listed(head.bias),
        "excerpt": head.windows.excerpt,
        "window": head.windows.size,
        "lm_windows": head.windows.lm_windows,
        "centroids": None if head.windows.centroids is None else _listed(head.windows.centroids),
        "unlabelled_rows": head.guessed_rows,
        "shares": None if head.shares is None else dict(zip(labels, _listed(head.shares), strict=True)),
    }


def open_head(export: Export, prompt: Prompt, lm: FrozenLM, device: torch.device) -> Head:
    """No weights load yet."""
    spec = export.head
    assert spec is not None
    readers: list[Reader] = []
    for each in spec.readers:
        readers.append(_open_reader(each, readers, lm, tuple(prompt.template.slots), device))
    embedder = next((each for each in readers if isinstance(each, EmbeddingReader)), None)
    centroids = np.array(spec.centroids) if spec.centroids else None
    windows = Windows(spec.excerpt, spec.window, spec.lm_windows, embedder, centroids)
    return Head(readers, [np.array(each.weights) for each in spec.readers], np.array(spec.bias), windows)


def inherited_readers(export: Export, panel: Panel) -> Sequence[Reader]:
    """Those of a saved head, for another fit."""
    prompt = Prompt(export.prompt, Template.unchecked(export.source_template))
    readers = open_head(export, prompt, panel.lm, panel.device).readers
    panel.embedder = next((each for each in readers if isinstance(each, EmbeddingReader)), None)
    return readers


def _reader_export(reader: Reader, weights: np.ndarray, lm: FrozenLM) -> ReaderExport:
    fields = {"kind": reader.kind, "weights": _listed(weights), **reader.exported()}
    if (model := reader.model) and model is not lm:
        fields |= {"name": model.name, "revision": model.revision, "fingerprint": model.fingerprint()}
    return ReaderExport.model_validate(fields)


def _open_reader(
    spec: ReaderExport, earlier: Sequence[Reader], lm: FrozenLM, slots: tuple[str, ...], device: torch.device
) -> Reader:
    if spec.kind == "ngrams":
        return NgramReader(slots)
    if spec.kind == "embedding":
        plan = plan_embedder(str(spec.name), spec.revision, None, spec.applies)
        plan = replace(plan, max_length=spec.max_length, prefix=plan.prefix if spec.prompt is None else spec.prompt)
        embedder = FrozenEmbedder(plan, device, lm.store)
        return EmbeddingReader(embedder.expecting(spec.fingerprint), slots)
    if spec.name:
        own = plan_reader(_READER, str(device), spec.name, spec.revision, None)
        lm = FrozenLM(own, spec.max_length or own.input_limit(1), lm.store).expecting(spec.fingerprint)
    prompt = Prompt(spec.prompt or "", Template.unchecked(spec.source_template))
    if spec.kind != "entailment":
        return (StateReader if spec.kind == "state" else EncoderDecoderReader)(lm, prompt)
    reader = EntailmentReader(lm, prompt, tuple(spec.claims))
    embedders = (each for each in earlier if isinstance(each, EmbeddingReader))
    return replace(reader, shortlister=next(embedders), shortlist=spec.shortlist) if spec.shortlist else reader


def _listed(values: np.ndarray) -> list:
    """With seven digits, which is all that the features have."""
    return list(np.char.mod("%.7g", values).astype(float).tolist())
