"""A head as the `head` of an export, and back."""

from collections.abc import Sequence
from dataclasses import replace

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
from promptopt.models.embedder import EmbedderPlan, plan_embedder
from promptopt.pretrained import find
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.export import EmbedderExport, Export, FullHeadExport, HeadExport, ReaderExport
from promptopt.settings import TaskLMSettings

# The readers of a full head have no settings of their own to take from.
_READER = TaskLMSettings(name="", revision=None, max_length=16, precision="fp32", batch_tokens=None, prefix_cache_mb=0)


def is_portable(reader: Reader, lm: FrozenLM, prompt: Prompt) -> bool:
    """Whether the first release's fields of a head can describe this reader."""
    if isinstance(reader, EmbeddingReader):
        return reader.model.plan.is_mean
    return reader.kind == "ngrams" or reader == StateReader(lm, prompt)


def head_export(best: Head, portable: Head | None, lm: FrozenLM, prompt: Prompt, labels: Sequence[str]) -> HeadExport:
    """`portable` fills the fields that any program can read. They are zeros where it lacks a reader."""
    found = dict(zip(portable.readers, portable.weights, strict=True)) if portable else {}
    weights = {reader.kind: _listed(each) for reader, each in found.items()}
    embedder = None
    for reader in found:
        if isinstance(reader, EmbeddingReader):
            model = reader.model
            named = {"name": model.name, "revision": model.revision, "fingerprint": model.fingerprint()}
            embedder = EmbedderExport.model_validate(named | reader.exported() | {"weights": weights[reader.kind]})
    full = None
    if best is not portable or best.excerpt:
        readers = [_reader_export(*each, lm) for each in zip(best.readers, best.weights, strict=True)]
        kinds = [reader.kind for reader in best.readers]
        full = FullHeadExport(readers=readers, kinds=kinds, bias=_listed(best.bias), excerpt=best.excerpt)
    optional = {"embedder": embedder, "ngram_weights": weights.get("ngrams"), "full": full}
    return HeadExport.model_validate(
        {
            "labels": labels,
            "template": prompt.template.text(prompt.text),
            "weights": weights.get("state") or _listed(np.zeros((len(labels), lm.plan.width))),
            "bias": _listed(portable.bias if portable else np.zeros(len(labels))),
            "labelled_rows": 0,
            "unlabelled_rows": best.guessed_rows,
            "shares": None if best.shares is None else dict(zip(labels, _listed(best.shares), strict=True)),
            "parts": [name for name, part in optional.items() if part],
            **optional,
        }
    )


def open_head(export: Export, prompt: Prompt, lm: FrozenLM, device: torch.device) -> Head:
    """No weights load yet."""
    spec, slots = export.head, tuple(prompt.template.slots)
    assert spec is not None
    if spec.full:
        readers: list[Reader] = []
        for each in spec.full.readers:
            readers.append(_open_reader(each, readers, lm, slots, device))
        weights = [np.array(each.weights) for each in spec.full.readers]
        return Head(readers, weights, np.array(spec.full.bias), spec.full.excerpt)
    found: dict[Reader, list[list[float]]] = {}
    if named := spec.embedder:
        plan = EmbedderPlan(find(named.name, named.revision, None), named.max_length)
        found[EmbeddingReader(FrozenEmbedder(plan, device, lm.store).expecting(named.fingerprint), slots)] = (
            named.weights
        )
    if np.any(spec.weights) or not found:
        found[StateReader(lm, prompt)] = spec.weights
    if spec.ngram_weights:
        found[NgramReader(slots)] = spec.ngram_weights
    return Head(list(found), list(map(np.array, found.values())), np.array(spec.bias))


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
        plan = plan_embedder(str(spec.name), spec.revision, None)
        embedder = FrozenEmbedder(replace(plan, max_length=spec.max_length or plan.max_length), device, lm.store)
        return EmbeddingReader(embedder.expecting(spec.fingerprint), slots)
    if spec.name:
        own = plan_reader(_READER, str(device), spec.name, spec.revision, None)
        lm = FrozenLM(own, spec.max_length or own.input_limit(1), lm.store).expecting(spec.fingerprint)
    prompt = Prompt(spec.prompt, Template.unchecked(spec.source_template))
    if spec.kind != "entailment":
        return (StateReader if spec.kind == "state" else EncoderDecoderReader)(lm, prompt)
    reader = EntailmentReader(lm, prompt, tuple(spec.claims))
    embedders = (each for each in earlier if isinstance(each, EmbeddingReader))
    return replace(reader, shortlister=next(embedders), shortlist=spec.shortlist) if spec.shortlist else reader


def _listed(values: np.ndarray) -> list:
    """With seven digits, which is all that the features have."""
    return list(np.char.mod("%.7g", values).astype(float).tolist())
