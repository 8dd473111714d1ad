"""Running a model over many whole texts, in batches of like length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from promptopt import onednn
from promptopt.models.encoding import Encoder
from promptopt.models.fast.forward import by_length, by_tokens
from promptopt.models.local.loading import BATCH_TOKENS
from promptopt.models.local.precisions import computing_in
from promptopt.models.local.steppers import padded
from promptopt.pretrained import Pretrained

MAX_TOKENS = 512


class TextModel:
    """A frozen model that reads whole texts in batches."""

    def __init__(self, source: Pretrained, auto_class: Any, device: torch.device, **options: object) -> None:
        self.model = source.load(auto_class, device, torch.float32, **options)
        onednn.speed_up(self.model)
        self.limit = min(source.positions, MAX_TOKENS)
        self.encoder = Encoder(source.tokenizer, "masked")
        self._padding = getattr(source.config, "pad_token_id", None)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids or [0] for ids in self.encoder.texts(texts, self.limit)]

    @torch.no_grad()
    def read(self, rows: Sequence[Sequence[int]], take: Callable[[Any, int, Sequence[int]], Tensor]) -> list[Tensor]:
        """`take(output, index, row)` for each row. Rows of like length share a batch."""
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
        found: dict[int, Tensor] = {}
        # A classifier without a padding token cannot tell where a padded row ends.
        alone = self._padding is None and hasattr(self.model, "score")
        tokens = 1 if alone else BATCH_TOKENS[self.model.device.type] // 2
        for batch in by_tokens(order, lambda i: len(rows[i]), tokens):
            ids, mask = padded([rows[i] for i in batch], self.model.device)
            with computing_in("fp32", self.model.device):
                output = self.model(input_ids=ids.masked_fill(mask == 0, self._padding or 0), attention_mask=mask)
            found |= {i: take(output, index, rows[i]) for index, i in enumerate(batch)}
        return [found[i] for i in range(len(rows))]


@torch.no_grad()
def in_batches(forward: Callable[..., Tensor], device: torch.device, *inputs: Sequence[Sequence[int]]) -> np.ndarray:
    """`forward(ids, mask, ...)` for the rows of token ids in the first of `inputs`. Any others are padded alike."""
    order, found = sorted(range(len(inputs[0])), key=lambda i: len(inputs[0][i])), []
    with computing_in("fp32", device):
        for batch in by_length(order, lambda i: len(inputs[0][i]), BATCH_TOKENS[device.type] // 2):
            (ids, mask), *others = (padded([rows[i] for i in batch], device) for rows in inputs)
            found.append(forward(ids, mask, *(each for each, _ in others)))
    return np.asarray(torch.cat(found).cpu().numpy()[np.argsort(order)])


def run_padded(model: Any, ids: Tensor, mask: Tensor, **more: Any) -> Any:
    """Some models count positions from the tokens that are not padding."""
    ids = ids.masked_fill(mask == 0, getattr(model.config, "pad_token_id", None) or 0)
    return model(input_ids=ids, attention_mask=mask, **more)
