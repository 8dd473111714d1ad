"""A task LM and an embedder as torch modules that ONNX can express, each with a tokenizer that takes bare texts."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from promptopt.errors import UserError
from promptopt.models.encoding import Encoder
from promptopt.models.interface import Input
from promptopt.models.local.loading import AUTO_CLASSES, ModelPlan
from promptopt.pretrained import Pretrained

CPU = torch.device("cpu")


class StateGraph(nn.Module):
    """From token ids to the input of the task LM's output layer at the answer."""

    def __init__(self, plan: ModelPlan, render: Callable[[str], Input], max_length: int) -> None:
        """`render` puts a text into the prompt's template."""
        super().__init__()
        if plan.encoder.kind == "seq2seq":
            raise UserError("--format onnx is for masked and causal task LMs. Use --format json.")
        self.model = plan.source.load(getattr(transformers, AUTO_CLASSES[plan.encoder.kind]), CPU)
        layer = self.model.get_output_embeddings()
        self._output = [layer]
        self.model.set_submodule(
            next(name for name, each in self.model.named_modules() if each is layer), nn.Identity()
        )
        # Two texts of one token each show which tokens the template adds.
        first, second = plan.encoder.encode([render("a"), render("the")], max_length)
        before = _shared(first.ids, second.ids)
        after = _shared(first.ids[::-1], second.ids[::-1])[::-1]
        (read,) = first.reads
        self._from_end = read >= len(before)
        self._place = read - len(first.ids) * self._from_end
        spaced = "".join(text for _, text in render("\0")).partition("\0")[0].endswith(" ")
        self.tokenizer: Tokenizer = plan.encoder.for_texts(before, after, spaced, max_length)

    def output_rows(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """The weights and the bias that the output layer had for these tokens. The graph does not hold that layer."""
        (layer,) = self._output
        return layer.weight[tokens], torch.zeros(len(tokens)) if layer.bias is None else layer.bias[tokens]

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = _run(self.model, ids, mask).logits
        places = mask.sum(1) * self._from_end + self._place
        return states.gather(1, places[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]


class EmbeddingGraph(nn.Module):
    """From token ids to what `Embedder` gives."""

    def __init__(self, source: Pretrained, max_length: int) -> None:
        super().__init__()
        self.model, encoder = source.load(transformers.AutoModel, CPU), Encoder(source.tokenizer, "masked")
        first, second = encoder.texts(["a", "the"], max_length)
        around = _shared(first, second), _shared(first[::-1], second[::-1])[::-1]
        self.tokenizer: Tokenizer = encoder.for_texts(*around, False, max_length)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return nn.functional.normalize((_run(self.model, ids, mask).last_hidden_state * mask[..., None]).sum(1))


def _run(model: Any, ids: Tensor, mask: Tensor) -> Any:
    """Some models count positions from the tokens that are not padding."""
    ids = ids.masked_fill(mask == 0, getattr(model.config, "pad_token_id", None) or 0)
    return model(input_ids=ids, attention_mask=mask, use_cache=False)


def _shared(first: Any, second: Any) -> list[int]:
    """The tokens that two sequences start with."""
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
