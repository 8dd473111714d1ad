"""This policy writes an instruction, orders its labels and picks its demonstrations."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
import torch
from torch import Tensor, nn
from torch.nn import functional

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.policy.backbone import Backbone
from promptopt.policy.lora import Lora, LoraModel
from promptopt.policy.policy import Adaptor, Rollout, gumbel_noise, taken
from promptopt.pretrained import around_a_message
from promptopt.prompts.instructions import OPENING, Parts, whole_sentences
from promptopt.prompts.words import Wording
from promptopt.settings import PolicySettings, PromptSettings

# A brief takes at most this many tokens, beside a description that is longer.
BRIEF_TOKENS = 400
# The policy LM reads no more than this, with its reply.
LONGEST_READ = 4096
# Adam moves each parameter by about the learning rate, so a bare table of logits needs a gain to keep up.
ORDER_GAIN = 500.0
# Each token is one of this many that the policy LM finds likeliest.
CHOICES = 32
TEMPERATURE = 0.8
MOST_SENTENCES = 2
# The logit of a choice that is not open.
CLOSED = -1e4
# An instruction is one line of plain prose, so these may only end it.
_NOT_PROSE = re.compile(r'[\n\r\t"“”:{}<>*#`\ufffd]')
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)(?<!\b[ei])(?<!\d)[.?!。]")


class InstructionAdaptor(nn.Module):
    """The MLP or LoRA steers the sentences, and a table has the logits of each place in the lists that follow."""

    def __init__(self, steering: Adaptor | Lora, places: int) -> None:
        super().__init__()
        self.steering = steering
        self.order = nn.Parameter(torch.zeros(places, CHOICES)) if places else None


class InstructionPolicy:
    """This `Policy` reads a brief. A rollout's positions are the sentences' tokens, then the places of the lists.

    Sentences differ in length, so they are padded at the start with positions that have only one choice. Of the
    states, `hidden` holds the frozen model's, `allowed` the tokens that could be chosen, and `written` is false for
    padding. LoRA reads the tokens again, from `ids`, in which -1 pads the start.
    """

    def __init__(
        self,
        backbone: Backbone,
        parts: Parts,
        settings: PolicySettings,
        prompt: PromptSettings,
        generator: torch.Generator,
        value_head: bool = False,
    ) -> None:
        self.backbone = backbone
        self.parts = parts
        self.prompt = prompt
        self._lora = None
        width = backbone.head.shape[1]
        if settings.adaptor == "lora":
            self._lora = LoraModel(backbone.model, generator, settings.gradient_checkpointing, value_head)
        steering = (
            self._lora.adaptor if self._lora else Adaptor(width, settings.hidden, width, "zero", generator, value_head)
        )
        # Each list's length, and the number of things that it is drawn from. Very many labels keep their order.
        labels = len(parts.labels) if len(parts.labels) <= CHOICES else 0
        self._lists = [(labels, labels), (parts.shots, len(parts.demonstrations))]
        self._places = labels + parts.shots
        self.adaptor = InstructionAdaptor(steering, self._places).to(backbone.device)

    @torch.no_grad()
    def sample(
        self, count: int, generator: torch.Generator | None, inputs: Sequence[str] = ()
    ) -> tuple[list[str], Rollout]:
        """The one input is the brief."""
        (brief,) = inputs
        length = self.prompt.length
        context = brief_tokens(self.backbone.tokenizer, brief)
        noise = gumbel_noise((count, length + self._places, CHOICES), generator).to(self.backbone.device)
        sentences, tokens, steps = self._write(context, noise[:, :length])
        picks, open_places = self._pick(noise[:, length:])
        actions, states, shift = self._states(context, tokens, steps)
        states["prior"] = torch.cat([states["prior"], open_places.log_softmax(-1)], 1)
        logits = self._logits(states, shift, self.adaptor)
        rollout = Rollout.sampled(logits, torch.cat([actions, picks], 1), self._values(states), states)
        labels, demonstrations = (each.tolist() for each in picks.split([size for size, _ in self._lists], 1))
        texts = [
            self.parts.joined(Wording(self.prompt).enforce(text), order or range(len(self.parts.labels)), shown)
            for text, order, shown in zip(sentences, labels, demonstrations, strict=True)
        ]
        return texts, rollout

    def logits(self, rollout: Rollout, adaptor: nn.Module | None = None) -> Tensor:
        states = rollout.states
        adaptor = adaptor or self.adaptor
        assert isinstance(adaptor, InstructionAdaptor)
        if self._lora is None:
            return self._logits(states, self._shift(states["hidden"], adaptor), adaptor)
        hidden = states["hidden"]
        # One sequence at a time needs no padding, which not every causal model can take.
        rows = [self._lora.states(ids[ids >= 0][None], adaptor.steering)[0] for ids in states["ids"].flatten(0, -2)]
        return self._logits(states, self._last(rows).view_as(hidden) - hidden, adaptor)

    def prior(self, rollout: Rollout) -> Tensor:
        return rollout.states["prior"]

    def values(self, rollout: Rollout) -> Tensor:
        return self._values(rollout.states)

    def constants(self) -> dict[str, Tensor]:
        return {}

    def _shift(self, hidden: Tensor, adaptor: InstructionAdaptor) -> Tensor:
        """LoRA is inside the model, so its states need nothing added."""
        return torch.zeros_like(hidden) if self._lora else adaptor.steering(_normalised(hidden))

    def _logits(self, states: Mapping[str, Tensor], shift: Tensor, adaptor: InstructionAdaptor) -> Tensor:
        rows = self._rows(states["allowed"])
        change = ((rows - rows.mean(-2, keepdim=True)) @ shift[..., None])[..., 0] * states["written"][..., None]
        if adaptor.order is not None:
            change = torch.cat([change, ORDER_GAIN * adaptor.order.expand(*change.shape[:-2], -1, -1)], -2)
        return states["prior"] + change

    def _values(self, states: Mapping[str, Tensor]) -> Tensor:
        """The places of the lists take the value of the last token."""
        values = self.adaptor.steering.values(_normalised(states["hidden"]))
        return torch.cat([values, values[..., -1:].repeat_interleave(self._places, -1)], -1)

    def _pick(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the picks [prompts, places], none twice in a list, and logits that are 0 for the choices left open."""
        picks = noise.new_zeros(noise.shape[:2], dtype=torch.long)
        logits = torch.zeros_like(noise)
        start = 0
        for size, options in self._lists:
            logits[:, start : start + size, options:] = CLOSED
            for place in range(start, start + size):
                assert self.adaptor.order is not None
                logits[:, place].scatter_(1, picks[:, start:place], CLOSED)
                learned = ORDER_GAIN * self.adaptor.order[place]
                picks[:, place] = (logits[:, place] + learned + noise[:, place]).argmax(-1)
            start += size
        return picks, logits

    def _rows(self, allowed: Tensor) -> Tensor:
        """Return [..., choices, width]. A hidden state's products with these are the logits of the allowed tokens."""
        return self.backbone.head[allowed] / TEMPERATURE

    def _write(self, context: list[int], noise: Tensor) -> tuple[list[str], list[list[int]], list[Tensor]]:
        """Sample plain sentences from the likeliest tokens. `noise` is [prompts, positions, choices].

        Return the texts, their tokens, and the actions, allowed tokens and hidden states [prompts, positions, ...].
        """
        count, positions, _ = noise.shape
        sequences = self.backbone.reading(context, count)
        breaks, ends = self._marks
        tokens: list[list[int]] = [[] for _ in range(count)]
        texts = [""] * count
        done = [False] * count
        steps = []
        for position in range(positions):
            hidden = sequences.hidden
            at_end = torch.tensor([text.endswith((".", "?", "!")) for text in texts], device=hidden.device)
            closed = breaks & ~ends & ~at_end[:, None]
            unshifted = onednn.linear(hidden, self.backbone.head, None)
            allowed = unshifted.masked_fill(closed, -torch.inf).topk(CHOICES).indices
            logits = (self._rows(allowed) @ (hidden + self._shift(hidden, self.adaptor))[..., None])[..., 0]
            actions = (logits + noise[:, position]).argmax(-1)
            chosen = taken(allowed, actions)
            steps.append((actions, allowed, hidden))
            for row, token in enumerate(chosen.tolist()):
                if not done[row]:
                    tokens[row].append(token)
                    text = self.backbone.tokenizer.decode(tokens[row], skip_special_tokens=True)
                    texts[row] = _NOT_PROSE.split(text)[0]
                    done[row] = bool(breaks[token]) or len(_SENTENCE_END.findall(text)) >= MOST_SENTENCES
            if all(done) or position + 1 == positions:
                break
            sequences.advance(chosen)
        # A first sentence that was cut off ends at its last comma.
        texts = [whole_sentences(text) or whole_sentences(text.rsplit(",", 1)[0].rstrip() + ".") for text in texts]
        return texts, tokens, [torch.stack(each, 1) for each in zip(*steps, strict=True)]

    @cached_property
    def _marks(self) -> tuple[Tensor, Tensor]:
        """These say whether each token ends the instruction, and whether it begins with the end of a sentence."""
        tokenizer = self.backbone.tokenizer
        size = len(self.backbone.head)
        texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(size)])
        special = set(tokenizer.all_special_ids) | set(range(len(tokenizer), size))
        # Part of a character decodes as U+FFFD, and so does not count as prose.
        breaks = [token in special or bool(_NOT_PROSE.search(text)) for token, text in enumerate(texts)]
        ends = [text.startswith((".", "?", "!")) for text in texts]
        return torch.tensor(breaks, device=self.backbone.device), torch.tensor(ends, device=self.backbone.device)

    def _states(
        self, context: list[int], tokens: list[list[int]], steps: list[Tensor]
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Return the actions, the states and the adaptor's shift, each padded at the start."""
        actions, allowed, hidden = (
            self._last([row[: len(own)] for row, own in zip(each, tokens, strict=True)]) for each in steps
        )
        is_written = self._last([hidden.new_ones(len(own), dtype=torch.bool) for own in tokens])
        states = {"allowed": allowed, "written": is_written}
        shift = self._shift(hidden, self.adaptor)
        if self._lora:
            rows = [allowed.new_tensor(context + own[:-1]) for own in tokens]
            frozen = self._last([self._lora.frozen_states(row[None])[0] for row in rows])
            width = min(self.backbone.source.positions, LONGEST_READ)
            states["ids"] = torch.stack([functional.pad(row, (width - len(row), 0), value=-1) for row in rows])
            shift = hidden - frozen
            hidden = frozen
        prior = (self._rows(allowed) @ hidden[..., None])[..., 0].log_softmax(-1)
        prior[~is_written] = prior.new_tensor([0.0] + [CLOSED] * (CHOICES - 1))
        return actions, states | {"hidden": hidden, "prior": prior}, shift

    def _last(self, rows: Sequence[Tensor]) -> Tensor:
        """Stack the last `prompt.length` entries of each row, with zeros in front of a shorter one."""
        length = self.prompt.length
        return torch.stack(
            [torch.cat([row.new_zeros(length, *row.shape[1:]), row[-length:]])[-length:] for row in rows]
        )


def _normalised(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:])


def brief_tokens(tokenizer: Any, brief: str) -> list[int]:
    """Encode the brief as a user's message, and the opening of the reply. The brief cannot hold a control token."""
    before = ""
    after = "\n\n"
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
