"""Generation from an application's messages: they gain examples as turns, and their system prompt is rewritten."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

from promptopt.data.examples import Splits
from promptopt.data.sameness import unseen
from promptopt.models.chat import ChatLM, Messages
from promptopt.predictor import Predictor
from promptopt.prompts.messages import ChatPrompt, Conversation, instruction_of, with_instruction
from promptopt.settings import Settings
from promptopt.tasks.generation import GenerationTask
from promptopt.tasks.task import Baselines
from promptopt.tasks.tokens import affords
from promptopt.tasks.turns import EXAMPLES_SHARE, checked_conversation, example_sets, shown_rows_note

# This many sets of examples are each tried on this many rows.
EXAMPLE_SETS = 6
TRIED_ON = 8


class ChatGenerationTask(GenerationTask):
    """The examples, and then a new system prompt, are each kept only if they clearly help on dev."""

    lm: ChatLM
    equals = ("examples",)

    def __init__(self, settings: Settings, splits: Splits, pins: Mapping[str, str], show_progress: bool) -> None:
        assert settings.task.messages is not None
        self.messages: Messages = settings.task.messages
        # An application reads a reply to its end.
        super().__init__(settings.having("task", stop=settings.task.stop or ""), splits, pins, show_progress)
        own = checked_conversation(self.lm, self.messages, settings.prompt.length)
        self._ladder = {"init": self.predictor(own.named(instruction_of(self.messages)))}

    def prompt(self, text: str) -> ChatPrompt:
        return Conversation.of(self.lm, with_instruction(self.messages, text)).named(text)

    @property
    def first_instruction(self) -> str | None:
        return instruction_of(self.messages) or super().first_instruction

    @property
    def init(self) -> ChatPrompt:
        return self.prompt(instruction_of(self.messages))

    def stages(self) -> Iterator[tuple[str, Predictor | None]]:
        shots = self.settings.prompt.shots
        sets = example_sets(self.lm, self.messages, self.train, self.answer, EXAMPLE_SETS, shots, self.settings.seed)
        prompts = [each.named(instruction_of(self.messages)) for each in sets]
        requests = len(sets) * TRIED_ON * self.workload().requests_a_query + 2 * len(self.reported_rows["dev"])
        if sets and affords(self, "the examples", prompts[0], requests):
            with self.deadline.attempt("the examples", EXAMPLES_SHARE):
                tried = (unseen(self.train, list(chain(*sets.values()))) or self.train)[:TRIED_ON]
                best = prompts[int(self.evaluator.rewards(self.exact_objective, prompts, tried).argmax())]
                shown = self._ladder["examples"] = self.predictor(best)
                if self.wins(self.evaluate(shown, "dev"), self.evaluate(self._ladder["init"], "dev")):
                    self.messages = best.conversation.messages
                    self.search_on(unseen(self.train, sets[best.conversation]), self.dev)
        yield "the examples", None

    def baselines(self, winner: Predictor) -> Baselines:
        return {key: partial(self._ladder.__getitem__, key) for key in self._ladder}

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        is_own = winner.prompt == self._ladder["init"].prompt
        notes = ["Kept your prompt, because no stage helped."] if is_own else []
        return winner, notes + shown_rows_note(self.settings.task.messages or (), self.messages)

    def exported(self, predictor: Predictor) -> dict[str, Any]:
        messages = with_instruction(self.messages, predictor.prompt.text)
        more = self.lm.request_fields(self.generation.spec.max_new_tokens)
        fields = {"messages": messages, "plain_messages": messages, "fields": more}
        return super().exported(predictor) | {"conversation": fields}
