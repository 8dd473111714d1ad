"""`prompt.style=instruction`: at each step the policy reads the best instruction so far, with its mistakes."""

from collections.abc import Sequence
from typing import Any

import torch

from promptopt.data.examples import Example
from promptopt.policy.instruction_policy import BRIEF_TOKENS, LONGEST_READ, InstructionPolicy, brief_tokens
from promptopt.policy.policy import Rollout
from promptopt.prompts.instructions import Brief, Shown, whole_sentences
from promptopt.prompts.prompt import PromptSource
from promptopt.prompts.words import Wording
from promptopt.search.candidates import Candidates
from promptopt.search.sampling import generator, seeded

SHOWN_EXAMPLES = 3
SHOWN_MISTAKES = 3
# The proposer writes this many drafts in the first step, and this many in every so many steps after it.
FIRST_DRAFTS = 4
LATER_DRAFTS = 2
DRAFT_EVERY = 2
ONLY_THE_INSTRUCTION = " Use at most 60 words, and reply with the instruction alone."


def fitted(brief: Brief, tokenizer: Any, room: int) -> Brief | None:
    """As much of the brief as the policy LM has room for. Beyond `BRIEF_TOKENS`, it loses only examples."""
    kept: Brief | None = brief
    while kept:
        limit = min(room, BRIEF_TOKENS) if kept.examples or kept.mistakes[1:] else room
        if len(brief_tokens(tokenizer, kept.text())) <= limit:
            break
        kept = kept.shorter()
    return kept


class Instructions(Candidates):
    """The instructions of a run: the user's own, the policy's and any drafts of the proposer's."""

    policy: InstructionPolicy

    def sample(self, rows: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        return self._write(self.settings.prompts, random)

    def rivals(self) -> list[str]:
        """The first step scores the starting instruction, so that its mistakes are known."""
        task = self.task
        step = self.history.step
        parts = self.policy.parts
        starts = [] if step or not task.first_instruction else [parts.around(task.first_instruction)]
        if (drafter := task.drafter) is None or step % DRAFT_EVERY:
            return starts
        brief = self._brief().text() + ONLY_THE_INSTRUCTION
        seed = seeded(self.seed, "draft", step).getrandbits(30)
        drafts = filter(None, map(_instruction_in, drafter.drafts(brief, LATER_DRAFTS if step else FIRST_DRAFTS, seed)))
        return starts + [parts.around(Wording(self.policy.prompt).enforce(draft)) for draft in drafts]

    def greedy(self) -> PromptSource:
        return self.named(self._write(1, None)[0][0])

    def entrants(self) -> list[PromptSource]:
        """Writing is slow, so fresh samples enter only if there was no step."""
        task = self.task
        ranking = self.history.ranking()
        starts = []
        if task.init and task.first_instruction:
            starts = [task.init.text, self.policy.parts.around(task.first_instruction)]
        fresh = [] if ranking else self._write(self.settings.prompts, generator(self.seed, "race"))[0]
        return [
            self.named(text) for text in dict.fromkeys([*starts, *ranking[:1], self.greedy().text, *ranking, *fresh])
        ]

    def _write(self, count: int, random: torch.Generator | None) -> tuple[list[str], Rollout]:
        backbone = self.policy.backbone
        room = min(backbone.source.positions, LONGEST_READ) - self.policy.prompt.length
        brief = fitted(self._brief(), backbone.tokenizer, room)
        assert brief is not None
        return self.policy.sample(count, random, [brief.text()])

    def _brief(self) -> Brief:
        task = self.task
        step = self.history.step
        parts = self.policy.parts
        best = next(iter(self.history.ranking(1)), None)
        random = seeded(self.seed, "brief", step)
        wrong = task.mistakes(task.prompt(best)) if best else []
        examples = [(row, "") for row in task.minibatches[step]]

        def shown(rows: Sequence[tuple[Example, str]], count: int) -> list[Shown]:
            drawn = random.sample(list(rows), min(count, len(rows)))
            return [Shown(row.text(task.template.slots), task.answer(row), said) for row, said in drawn]

        mistakes = shown(wrong, SHOWN_MISTAKES)
        return Brief(
            task.settings.task.description,
            task.first_instruction if best is None else parts.sentences(best),
            parts.labels,
            shown(examples, SHOWN_EXAMPLES + SHOWN_MISTAKES - len(mistakes)),
            mistakes,
        )


def _instruction_in(reply: str) -> str:
    """Without a line that only introduces it, and without braces, which would read as a slot."""
    first, _, rest = (reply := reply.replace("{", "").replace("}", "")).strip().partition("\n")
    return whole_sentences(rest if first.rstrip("* ").endswith(":") and rest else reply)
