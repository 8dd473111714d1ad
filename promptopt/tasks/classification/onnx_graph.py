"""A classifier as one graph, from the token ids of each of its readers to the labels' probabilities."""

from typing import Any

import torch
from torch import Tensor, nn

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.heads.head import Head
from promptopt.heads.readers import UNJUDGED, EmbeddingReader, EntailmentReader, Reader, StateReader
from promptopt.models.onnx_graphs import EmbeddingGraph, EntailmentGraph, Graph, Render, StateGraph
from promptopt.prompts.prompt import Prompt
from promptopt.runs.export import Export


class ClassifierGraph(nn.Module):
    """`parts` are its readers' graphs, by the prefix of their inputs and of their tokenizer's file."""

    def __init__(self, parts: dict[str, Graph], weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.parts, self.graphs = parts, nn.ModuleList(parts.values())
        self._weights, self._bias = weights.float(), bias.float()

    def scores(self, given: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(self.features(given), 1) @ self._weights.T + self._bias

    def features(self, given: tuple[Tensor, ...]) -> list[Tensor]:
        return [graph(*given[2 * index : 2 * index + 2]) for index, graph in enumerate(self.graphs)]


class HeadGraph(ClassifierGraph):
    """A head over any readers. Its last input says whether the rows are the windows of one text."""

    def __init__(self, head: Head, task_lm: str) -> None:
        parts: dict[str, Graph] = {}
        # For a reader that judges only some labels: its embedder's place, the claims' embeddings, and how many.
        self._shortlists: dict[int, tuple[int, Tensor, int]] = {}
        for index, reader in enumerate(head.readers):
            assert reader.model is not None
            prefix = "embedder_" if reader.kind == "embedding" else "" if reader.model.name == task_lm else None
            parts[f"reader{index}_" if prefix is None or prefix in parts else prefix] = _graph(reader)
            if isinstance(reader, EntailmentReader) and (embedder := reader.shortlister):
                claims = torch.tensor(embedder.embed(reader.claims))
                self._shortlists[index] = head.readers.index(embedder), claims, reader.shortlist
        super().__init__(parts, torch.cat([torch.tensor(each) for each in head.weights], 1), torch.tensor(head.bias))
        self._head = head

    def features(self, given: tuple[Tensor, ...]) -> list[Tensor]:
        found = super().features(given)
        for index, (embedder, claims, count) in self._shortlists.items():
            likeness = found[embedder] @ claims.T
            found[index] = found[index].masked_fill(likeness < likeness.topk(count).values[:, -1:], UNJUDGED)
        return found

    def forward(self, *given: Tensor) -> Tensor:
        features = self.features(given)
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
        return (torch.cat(features, 1) @ self._weights.T + self._bias).softmax(1)


class WordGraph(ClassifierGraph):
    """The task LM with its label words."""

    def __init__(self, export: Export, prompt: Prompt, plan: Any) -> None:
        words = [word for label in export.labels for word in export.words[label]]
        offsets = torch.tensor([(export.offsets or {}).get(x, 0.0) for x in export.labels for _ in export.words[x]])
        graph: Graph
        if plan.can.entails:
            graph = EntailmentGraph(plan, _render(prompt), words, export.max_length)
            weights, bias = torch.eye(len(words)), torch.zeros(len(words))
        elif long := [word for word in words if plan.token_count(word) > 1]:
            raise UserError(f"--format onnx needs a head, or label words of one token, and {long[0]!r} has several.")
        else:
            graph = state = StateGraph(plan.model, _render(prompt), export.max_length)
            weights, bias = state.output_rows([plan.word_key(word)[0] for word in words])
        super().__init__({"": graph}, weights, bias + offsets)
        self._sizes = [len(export.words[label]) for label in export.labels]

    def forward(self, *given: Tensor) -> Tensor:
        return torch.stack([each.sum(1) for each in self.scores(given).softmax(1).split(self._sizes, 1)], 1)


def _graph(reader: Reader) -> Graph:
    if isinstance(reader, EmbeddingReader):
        return EmbeddingGraph(reader.model.plan)
    assert isinstance(reader, StateReader | EntailmentReader)
    plan: Any = reader.model.plan
    if isinstance(reader, EntailmentReader):
        return EntailmentGraph(plan, _render(reader.prompt), reader.claims, reader.model.max_length)
    return StateGraph(plan.model, _render(reader.prompt), reader.model.max_length, reader.kind == "encoder_decoder")


def _render(prompt: Prompt) -> Render:
    return lambda text: prompt.render(Example({prompt.template.slots[0]: text}, ""))
