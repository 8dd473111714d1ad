"""Models that read whole texts: the judges of style, and an entailment model as a task LM."""

import logging
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.models.backends import BATCH_TOKENS, computing_in, padded, read_padded, run_padded
from promptopt.models.encoding import SEGMENT_SLACK, Encoder
from promptopt.models.lowering import lower
from promptopt.models.model import PROBE, Abilities, Input, Precision, TaskLM
from promptopt.models.store import Store
from promptopt.pretrained import Pretrained
from promptopt.settings import TaskLMSettings

log = logging.getLogger(__name__)

MAX_TOKENS = 512


def read_rows(
    model: Any, rows: Sequence[Sequence[int]], run: Callable[[Tensor, Tensor, list[int]], Any]
) -> list[Tensor]:
    """This is `read_padded`, without gradients and in the batches that suit the model."""
    # A classifier without a padding token cannot tell where a row ends, unless it is alone.
    is_alone = hasattr(model, "score") and getattr(model.config, "pad_token_id", None) is None
    with computing_in("fp32", model.device):
        return read_padded(model, rows, 0 if is_alone else BATCH_TOKENS[model.device.type] // 2, run)


class TextModel:
    """A frozen model that reads whole texts in batches."""

    def __init__(self, source: Pretrained, auto_class: Any, device: torch.device, **options: object) -> None:
        self.model = source.load(auto_class, device, **options)
        onednn.speed_up(self.model)
        self.limit = min(source.positions, MAX_TOKENS)
        self.encoder = Encoder(source.tokenizer, "masked")

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids or [0] for ids in self.encoder.texts(texts, self.limit)]

    def read(self, rows: Sequence[Sequence[int]], take: Callable[[Any, int, Sequence[int]], Tensor]) -> list[Tensor]:
        """Return `take(output, index, row)` for each row, where `index` is its place in its batch."""

        def run(ids: Tensor, mask: Tensor, places: list[int]) -> list[Tensor]:
            output = run_padded(self.model, ids, mask)
            return [take(output, index, rows[place]) for index, place in enumerate(places)]

        return read_rows(self.model, rows, run)


class EntailmentLM(TaskLM):
    """A word's score is the log-odds that the prompt with that word, the hypothesis, follows from the text."""

    kind = "entailment"
    can = Abilities(entails=True)
    width = 1

    def __init__(self, settings: TaskLMSettings, source: Pretrained, device: torch.device, store: Store) -> None:
        super().__init__(source.name, store, source)
        self.device = device
        self.max_length = min(settings.max_length, source.positions)
        labels = source.config.id2label
        if not (found := [index for index, label in labels.items() if str(label).lower().startswith("entail")]):
            raise UserError(
                f"{source.name} is a classifier with no entailment label. Its labels are {list(labels.values())[:5]}. "
                "Name a language model, or one that was trained for entailment, as task_lm=nli does."
            )
        self.label_index = int(found[0])

    @property
    def identity(self) -> str:
        return f"{self.name}@{self.revision} {self.max_length} {self.device.type} entailment"

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.source.tokenizer, "masked")

    def word_key(self, word: str) -> Hashable:
        return self.encoder.words([word])[0]

    def token_count(self, text: str) -> int:
        return len(self.encoder.words([text])[0])

    def check_room(self, segments: Input) -> None:
        premise, hypothesis = statement(segments, "a")
        self.encoder.pairs([premise], [hypothesis], self.max_length)

    def entailment(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        self._count_cuts(inputs)
        statements = [statement(segments, word) for segments, word in zip(inputs, words, strict=True)]
        return self._stored("entailment", statements, lambda some: self.loaded.judge(some))[:, 0]

    def _cut_texts(self, segments: Input) -> list[str]:
        # A character of ASCII is at most a token and its word's start, so a short text needs no tokenizer.
        whole = "".join(text for _, text in segments)
        if whole.isascii() and 2 * len(whole) + SEGMENT_SLACK <= self.max_length:
            return []
        return self.encoder.cut_texts(tuple(each for each in segments if each.role != "answer"), self.max_length)

    def _open(self) -> "EntailmentModule":
        log.info("Loading %s (entailment) on %s", self.name, self.device)
        module = EntailmentModule(self, self.device)
        onednn.speed_up(module)
        return module


def statement(segments: Input, word: str) -> tuple[str, str]:
    """Return the premise, which ends with the last text, and the hypothesis."""
    end = max(index for index, (role, _) in enumerate(segments) if role == "text") + 1
    if any(role == "answer" for role, _ in segments[:end]):
        raise UserError("For an entailment model, task.template needs {mask} after the text: '{text} {prompt} {mask}.'")
    hypothesis = "".join(word.strip().rstrip(".") if role == "answer" else text for role, text in segments[end:])
    return "".join(text for _, text in segments[:end]), hypothesis.strip()


class EntailmentModule(nn.Module):
    """The loaded weights of an `EntailmentLM`."""

    def __init__(self, lm: EntailmentLM, device: torch.device) -> None:
        super().__init__()
        self.lm = lm
        self.model = lm.source.load(AutoModelForSequenceClassification, device)
        shorten_deberta(self.model)

    def allows_padding(self) -> bool:
        return True

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        statements = [statement(each, word) for each in inputs for word in words]
        return self.judge(statements)[:, 0].reshape(len(inputs), len(words))

    def fingerprint(self) -> np.ndarray:
        return self.judge([(PROBE, "It was late.")])[0, :16]

    def lower(self) -> None:
        lower(self.model, lambda texts: self.judge([(text, "It was late.") for text in texts]))

    def judge(self, statements: Sequence[tuple[str, str]]) -> np.ndarray:
        """Return [statements, 1 + width]: the log-odds, and the last state of the first token."""
        premises, hypotheses = zip(*statements, strict=True)
        pairs = self.lm.encoder.pairs(premises, hypotheses, self.lm.max_length)

        def run(ids: Tensor, mask: Tensor, places: list[int]) -> Tensor:
            types, _ = padded([pairs[place].type_ids for place in places], ids.device, length=ids.shape[1])
            return self(ids, mask, types)

        return torch.stack(read_rows(self.model, [pair.ids for pair in pairs], run)).cpu().numpy()

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        more = {"token_type_ids": types} if getattr(self.model.config, "type_vocab_size", 0) > 1 else {}
        output = run_padded(self.model, ids, mask, output_hidden_states=True, **more)
        states = output.get("hidden_states") or output.decoder_hidden_states
        others = [index for index in range(output.logits.shape[1]) if index != self.lm.label_index]
        log_odds = output.logits[:, self.lm.label_index] - output.logits[:, others].logsumexp(1)
        return torch.cat([log_odds[:, None], states[-1][:, 0]], 1)


def shorten_deberta(model: Any) -> None:
    """Spare DeBERTa the work that no answer needs, which can be half of a short text's time."""
    if model.config.model_type != "deberta-v2":
        return
    encoder = model.deberta.encoder
    # After the last attention, only the first token matters.
    encoder.layer[-1].attention.output.register_forward_pre_hook(lambda _, given: tuple(x[:, :1] for x in given))
    for layer in (each.attention.self for each in encoder.layer):
        if layer.relative_attention and layer.share_att_key:
            table = encoder.get_rel_embedding()
            projected = {name: getattr(layer, name)(table[None]) for name in ("query_proj", "key_proj")}
            vars(layer)["disentangled_attention_bias"] = partial(_position_bias, layer, projected)


def _position_bias(layer: Any, projected: dict[str, Tensor], query: Tensor, key: Tensor, *more: Any) -> Any:
    """transformers projects all 512 distances in each pass, and multiplies every token by them.

    The table is centred on distance 0, and no distance's bucket is farther from there than the distance itself.
    """
    centre = layer.pos_ebd_size
    # An exported graph must serve any length.
    span = centre if torch.compiler.is_exporting() or key.shape[-2] >= centre // 2 else key.shape[-2]
    short = copy(layer)
    short.pos_ebd_size = span
    for name, table in projected.items():
        vars(short)[name] = lambda _, table=table: table[:, centre - span : centre + span]
    return type(layer).disentangled_attention_bias(short, query, key, *more)
