"""Running a judge or an embedder over many short texts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from promptopt import onednn
from promptopt.models.encoding import Encoder
from promptopt.models.fast.forward import by_tokens
from promptopt.models.local.loading import BATCH_TOKENS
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
            output = self.model(input_ids=ids.masked_fill(mask == 0, self._padding or 0), attention_mask=mask)
            found |= {i: take(output, index, rows[i]) for index, i in enumerate(batch)}
        return [found[i] for i in range(len(rows))]
