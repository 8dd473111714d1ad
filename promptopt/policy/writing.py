"""Letting the policy LM write a few sentences in reply to a brief."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import torch
from torch import Tensor

from promptopt import onednn
from promptopt.chat import around_a_message
from promptopt.errors import UserError
from promptopt.policy.backbone import Backbone
from promptopt.prompts.instructions import OPENING, whole_sentences

# Each token is one of this many that the policy LM finds likeliest.
CHOICES = 32
TEMPERATURE = 0.8
MOST_SENTENCES = 2
# The logit of a choice that is not open.
CLOSED = -1e4
# An instruction is one line of plain prose, so these may only end it.
_NOT_PROSE = re.compile(r'[\n\r\t"“”:{}<>*#`\ufffd]')
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)(?<!\b[ei])(?<!\d)[.?!。]")


class Written(NamedTuple):
    """Sentences, and the choices that wrote them. Past its length, a row of each tensor means nothing."""

    texts: list[str]
    lengths: Tensor  # [prompts]
    actions: Tensor  # [prompts, positions], indices into `allowed`
    allowed: Tensor  # [prompts, positions, choices], token ids
    hidden: Tensor  # [prompts, positions, width]


def brief_tokens(tokenizer: Any, brief: str) -> list[int]:
    """The brief as a user's message, and the opening of the reply. The brief cannot hold a control token."""
    before, after = "", "\n\n"
    if tokenizer.chat_template:
        try:
            before, after = around_a_message(tokenizer)
        except (ValueError, jinja2.TemplateError) as error:
            raise UserError(f"Cannot use the chat template of policy_lm.name ({error}).") from error
    start = [] if tokenizer.chat_template else [tokenizer.bos_token_id or tokenizer.eos_token_id or 0]
    return start + [
        token
        for text, plain in ((before, False), (brief, True), (after + OPENING, False))
        for token in tokenizer(text, add_special_tokens=False, split_special_tokens=plain, verbose=False).input_ids
    ]


class SentenceSampler:
    """It samples among the likeliest tokens that keep to plain sentences, and stops at the end of one."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone

    def rows(self, allowed: Tensor) -> Tensor:
        """[..., choices, width]: a hidden state's products with these are the logits of the allowed tokens."""
        return self.backbone.head[allowed] / TEMPERATURE

    def write(self, context: list[int], noise: Tensor, shift: Callable[[Tensor], Tensor]) -> Written:
        """`noise` is [prompts, positions, choices]. `shift` gives what the adaptor adds to a hidden state."""
        count, positions, _ = noise.shape
        decoding, (breaks, ends) = self.backbone.reading(context, count), self._marks
        tokens: list[list[int]] = [[] for _ in range(count)]
        texts, done, steps = [""] * count, [False] * count, []
        for position in range(positions):
            hidden = decoding.hidden
            at_end = torch.tensor([text.endswith((".", "?", "!")) for text in texts], device=hidden.device)
            closed = breaks & ~ends & ~at_end[:, None]
            unshifted = onednn.linear(hidden, self.backbone.head, None)
            allowed = unshifted.masked_fill(closed, -torch.inf).topk(CHOICES).indices
            logits = (self.rows(allowed) @ (hidden + shift(hidden))[..., None])[..., 0]
            actions = (logits + noise[:, position]).argmax(-1)
            chosen = allowed.gather(-1, actions[:, None])[:, 0]
            steps.append((actions, allowed, hidden))
            for row, token in enumerate(chosen.tolist()):
                if not done[row]:
                    tokens[row].append(token)
                    text = self.backbone.tokenizer.decode(tokens[row], skip_special_tokens=True)
                    texts[row] = _NOT_PROSE.split(text)[0]
                    done[row] = bool(breaks[token]) or len(_SENTENCE_END.findall(text)) >= MOST_SENTENCES
            if all(done) or position + 1 == positions:
                break
            decoding.advance(chosen)
        # A first sentence that was cut off ends at its last comma.
        texts = [whole_sentences(text) or whole_sentences(text.rsplit(",", 1)[0].rstrip() + ".") for text in texts]
        lengths = torch.tensor(list(map(len, tokens)), device=hidden.device)
        return Written(texts, lengths, *(torch.stack(each, 1) for each in zip(*steps, strict=True)))

    @cached_property
    def _marks(self) -> tuple[Tensor, Tensor]:
        """For each token: whether it ends the instruction, and whether it begins with the end of a sentence."""
        tokenizer, size = self.backbone.tokenizer, len(self.backbone.head)
        texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(size)])
        special = set(tokenizer.all_special_ids) | set(range(len(tokenizer), size))
        # Part of a character decodes as U+FFFD, and so does not count as prose.
        breaks = [token in special or bool(_NOT_PROSE.search(text)) for token, text in enumerate(texts)]
        ends = [text.startswith((".", "?", "!")) for text in texts]
        return torch.tensor(breaks, device=self.backbone.device), torch.tensor(ends, device=self.backbone.device)
