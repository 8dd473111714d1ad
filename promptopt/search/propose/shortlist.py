"""The words that the policy LM suggests for a prompt, and the policy over those that are chosen."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.policy.backbone import Backbone, find_backbone, prompt_tokens
from promptopt.policy.lora import LoraWordPolicy
from promptopt.policy.policy import Policy, WordPolicy
from promptopt.pretrained import pick_device
from promptopt.prompts.words import OUT_OF_PLACE, Vocabulary, Wording
from promptopt.search.sampling import generator
from promptopt.settings import Settings

COMMON_WORDS = 2000
BROAD_WORDS = 10_000
CONTEXT_TOKENS = 16
# At its position, a token of the starting prompt has this probability.
INIT_PROBABILITY = 0.5


class Suggestions(NamedTuple):
    """Words to try as a prompt's last word and as any other, best first."""

    last: Sequence[str]
    anywhere: Sequence[str]

    def vocabulary(self, width: int) -> Vocabulary:
        """The suggestions as they are, which cost no query."""
        return Vocabulary(interleaved(*self)[: 2 * width])


class Shortlist:
    """It suggests words from what the policy LM knows, and builds the policy over the chosen ones."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.source = find_backbone(settings.policy_lm.name, settings.policy_lm.revision)
        prompt = settings.prompt
        needed = 0 if prompt.is_instruction else len(prompt_tokens(self.source.tokenizer, prompt.init or ""))
        # These are the prompt's settings, made long enough for the starting prompt.
        self.prompt = prompt.model_copy(update={"length": max(prompt.length, needed)})

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone(self.source, pick_device(self._settings.device), Wording(self.prompt).bans)

    @property
    def words(self) -> Mapping[str, int]:
        """The policy LM's whole words, the commonest first."""
        if not self.backbone.words:
            raise UserError("For a prompt of words, policy_lm.name needs a byte-level tokenizer, such as GPT-2's.")
        return self.backbone.words

    def vocabulary(self, pieces: Sequence[str] | None = None, prior: Tensor | None = None) -> Vocabulary:
        """Without `pieces`, every token that the settings allow."""
        return Vocabulary(pieces or list(self.backbone.pieces if self.prompt.tokens == "all" else self.words), prior)

    def policy(self, vocabulary: Vocabulary, value_head: bool = False) -> Policy:
        kind = LoraWordPolicy if self._settings.policy_lm.adaptor == "lora" else WordPolicy
        random = generator(self._settings.seed, "init")
        return kind(self.backbone, vocabulary, self._settings.policy_lm, self.prompt, random, value_head)

    def before(self, answers: Sequence[str], rows: Sequence[Example]) -> Suggestions:
        """For the last place, the common words that the policy LM expects the answers to follow."""
        backbone = self.backbone
        words = list(self.words)[:COMMON_WORDS]
        firsts = [backbone.encode(" " + answer.strip())[0] for answer in answers]
        start = backbone.encode(".")
        fit = backbone.next_log_probs([[*start, self.words[word]] for word in words], firsts).mean(1)
        return Suggestions([words[i] for i in fit.argsort(descending=True, stable=True)], self._openers(rows))

    def broadly(self, rows: Sequence[Example]) -> Suggestions:
        """Where nothing tells which words will help: a broad sample, the commonest words and the likeliest."""
        words = list(self.words)
        order = torch.randperm(min(BROAD_WORDS, len(words)), generator=generator(self._settings.seed, "words"))
        return Suggestions([words[i] for i in order], interleaved(words, self._openers(rows)))

    def neighbours(self, seeds: list[str]) -> list[str]:
        """Words near the seeds in the policy LM's embedding, the seeds taking turns."""
        words = list(self.words)
        rows = self.backbone.head[list(self.words.values())]
        rows = torch.nn.functional.normalize(rows - rows.mean(0))
        nearest = (rows[[words.index(seed) for seed in seeds]] @ rows.T).topk(min(256, len(words))).indices
        return interleaved(*([words[i] for i in row] for row in nearest.tolist()))

    def favouring(self, vocabulary: Vocabulary, start: str) -> Vocabulary:
        """Make the words of `start` likely at the last positions, and a required word of one token likely anywhere."""
        prompt = self.prompt
        # The policy LM's own tokens are only fragments of another language's words.
        own = [f" {word}" if f" {word}" in vocabulary.pieces else None for word in start.split()]
        init = (own if prompt.tokens == "task_lm" else self.backbone.split(start))[-prompt.length :]
        required = [piece for word in prompt.required or [] if (piece := " " + word.strip()) in self.backbone.pieces]
        added = [piece for piece in dict.fromkeys([*init, *required]) if piece and piece not in vocabulary.pieces]
        pieces = [*vocabulary.pieces, *added]
        flat = torch.zeros(prompt.length, len(vocabulary.pieces))
        prior = (flat if vocabulary.prior is None else vocabulary.prior).log_softmax(-1)
        prior = torch.nn.functional.pad(prior, (0, len(added)), value=OUT_OF_PLACE)
        for piece in required:
            prior[:, pieces.index(piece)] = -torch.tensor(float(prompt.length)).log()
        probs = prior.softmax(-1)
        for position, each in enumerate(init, prompt.length - len(init)):
            if each:
                probs[position] *= 1 - INIT_PROBABILITY
                probs[position, pieces.index(each)] += INIT_PROBABILITY
        return Vocabulary(pieces, probs.log().clamp(min=OUT_OF_PLACE))

    def _openers(self, rows: Sequence[Example]) -> list[str]:
        """All words, by how likely the policy LM thinks them after the rows' texts."""
        words = list(self.words)
        tokens = list(self.words.values())
        texts = [self.backbone.encode(" ".join(row.fields.values()) or ".") for row in rows]
        fit = torch.cat([self.backbone.next_log_probs([text[-CONTEXT_TOKENS:]], tokens) for text in texts]).mean(0)
        return [words[i] for i in fit.argsort(descending=True, stable=True)]


def interleaved(*rankings: Sequence[str]) -> list[str]:
    """Several rankings as one, taking turns."""
    places = sorted((place, which, word) for which, each in enumerate(rankings) for place, word in enumerate(each))
    return list(dict.fromkeys(word for _, _, word in places))
