"""These are the tasks in which the task LM writes an output for each row: generate, style and custom."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from promptopt.data.examples import Example, Splits
from promptopt.data.files import matching_lines
from promptopt.data.table import ReadOptions
from promptopt.errors import RunError, ServerDown, UserError
from promptopt.models.encoding import MAX_WORD_TOKENS
from promptopt.models.model import TaskLM
from promptopt.predictor import Predictor
from promptopt.pretrained import pick_device
from promptopt.prompts.messages import TEMPLATE
from promptopt.prompts.prompt import Pair, Prompt, PromptSource, Template
from promptopt.prompts.words import Vocabulary, Wording
from promptopt.runs.export import Export, GenerationExport
from promptopt.search.budget import FRACTIONS
from promptopt.search.candidates import exported_prompt
from promptopt.search.evaluator import Objective, mean_reward
from promptopt.search.propose.climbing import ROUND_QUERIES, Climb
from promptopt.search.sampling import generator, seeded
from promptopt.search.state import Choices
from promptopt.settings import Settings
from promptopt.tasks.custom import CustomReward
from promptopt.tasks.generator import Generation, Judge, TextGenerator
from promptopt.tasks.overlap import OverlapJudge
from promptopt.tasks.style import StyleJudge
from promptopt.tasks.task import Baselines, Task, Workload

if TYPE_CHECKING:
    from promptopt.tasks.evaluating import EvalRequest

log = logging.getLogger(__name__)

# A model that follows instructions takes them first.
INSTRUCTED_TEMPLATE = "{prompt} {text} {mask}"
INSTRUCTION_TEMPLATE = "{prompt}\n\nInput: {text}\nOutput: {mask}"
# Climbing takes the shorter half of this many rows, since they cost least, but no fewer than the second number.
CLIMBED_ON = 512
FEWEST_CLIMBED_ON = 32
# It scores at most this much of a wanted output, and of a rewrite only the first words.
SCORED_CHARACTERS = 64
START_WORDS = 3


class GenerationTask(Task):
    """With `task=generate`, outputs are compared with references, such as the answers to questions."""

    # Sampled rewards are noisy.
    fewest_rows = 8
    # This is the default template for a model that only continues text.
    continuing_template: ClassVar[str] = "{text} {prompt} {mask}"
    # Climbing may take this fraction of the queries.
    climbing_fraction: ClassVar[float] = FRACTIONS["climbing to an answer"]

    def __init__(
        self, settings: Settings, splits: Splits, pins: Mapping[str, str], show_progress: bool, writes: bool = True
    ) -> None:
        """A task that never `writes` has only its judge."""
        self.judge = self.open_judge(settings, splits, pins)
        if not self.judge.needs_outputs:
            log.info("The reward has no `outputs` parameter, so no task LM is used.")
        self.writes = writes and self.judge.needs_outputs
        super().__init__(settings, splits, pins, show_progress)
        self.template = self._template([*splits.train, *splits.test][0])
        spec = self._decoding([row.reference for row in splits.train if settings.task.kind == "generate"])
        if self.lm:
            self.lm.leave_room(max(spec.max_new_tokens or 2 * settings.task_lm.max_length, MAX_WORD_TOKENS))
        self.generation = Generation(self.lm, spec, self.judge, settings.task.groups)
        self.objective = self.exact_objective = Objective(self.generation, mean_reward)
        # Selection takes fresh samples, so that a lucky one cannot win. Its replies are not saved.
        if self.generation.is_random or settings.prompt.mode == "per_input":
            self.exact_objective = Objective(replace(self.generation, draw="selection"), mean_reward)

    def open_judge(self, settings: Settings, splits: Splits, pins: Mapping[str, str]) -> Judge:
        return OverlapJudge(settings.task.metric)

    def open_lm(self) -> TaskLM | None:
        lm = super().open_lm() if self.writes else None
        if lm and not lm.can.generate:
            raise UserError(
                f"{lm.name} is a masked model, which cannot generate text. "
                "Set task_lm=distilgpt2, flan-t5-small or smollm2-instruct, or another task_lm.name."
            )
        return lm

    @property
    def revisions(self) -> dict[str, str]:
        return {**self.judge.revisions, **super().revisions}

    def workload(self) -> Workload:
        task = self.settings.task
        sizes = [len(rows) for rows in self.reported_rows.values()]
        baselines = 2 + (task.manual is not None) + (self.settings.prompt.init is not None)
        final = sum(sizes) + baselines * sizes[-1]
        return Workload(final, task.samples * task.groups, self.generation.spec.max_new_tokens)

    def propose(self) -> Vocabulary:
        """Climb by the likelihood of wanted outputs, where that can be had and paid for, or else screen by reward."""
        prompt = self.shortlist.prompt
        queries = self.climbing_fraction * (1 - self.settings.search.race) * self.budget.nominal
        if queries < prompt.length * ROUND_QUERIES or not (targets := self._targets()):
            return super().propose()
        objective = Objective(self._likelihoods, mean_reward)
        random = seeded(self.settings.seed, "climb")
        climb = Climb(self.evaluator, objective, self.template, targets, self.shortlist, random)
        climb.run(queries)
        self.choices.seeded = [Wording(prompt).enforce(text) for text in climb.milestones()]
        return climb.vocabulary(self.width())

    def wanted_start(self, row: Example) -> str:
        """Return the text that climbing makes the task LM likely to write."""
        return row.reference

    def rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> tuple[np.ndarray, np.ndarray]:
        return replies, replies

    def predictor(self, prompt: PromptSource) -> Predictor:
        return TextGenerator(prompt, self.generation)

    def baselines(self, winner: Predictor) -> Baselines:
        shortlist = self.shortlist
        if not shortlist.backbone.words:
            return super().baselines(winner)
        random = RandomPrompts(self.template, shortlist.prompt.length, self.settings.seed, shortlist.vocabulary())
        return super().baselines(winner) | {"random": partial(self.predictor, random)}

    def _template(self, row: Example) -> Template:
        settings = self.settings
        if settings.task.messages:
            return TEMPLATE
        given = settings.task.template or (INSTRUCTION_TEMPLATE if settings.prompt.is_instruction else None)
        if self.lm is None:
            template = Template.unchecked("{prompt}")
        elif not row.fields and not given:
            template = Template.unchecked("{prompt}{mask}")
        else:
            default = INSTRUCTED_TEMPLATE if self.lm.can.follow_instructions else self.continuing_template
            template = Template.parse(given or default, True)
            template.for_causal()  # This refuses a slot after the answer.
        for slot in template.slots or (["text"] if settings.prompt.mode == "per_input" else []):
            if slot not in row.fields:
                columns = f"Its columns are {', '.join(row.fields)}." if row.fields else "Set data.train."
                raise UserError(f"The data has no column for {{{slot}}}. {columns} See data.text and task.template.")
        return template

    def _decoding(self, references: Sequence[str]) -> GenerationExport:
        """The references set the outputs' length and their end, unless the user does."""
        task = self.settings.task
        longest = task.max_new_tokens
        if self.lm and references and longest is None:
            longest = 2 + 5 * max(map(self.lm.token_count, sorted(references, key=len)[-20:])) // 4
        stop = self.template.stop
        # Stopping at a line break would cut short the references that hold one.
        if stop == "\n" and any("\n" in each for each in references):
            stop = ""
        return GenerationExport(
            task=task.kind,
            samples=task.samples,
            top_k=task.top_k,
            stop=stop if task.stop is None else task.stop,
            max_new_tokens=longest,
            lowercase=task.lowercase,
            seed=self.settings.seed,
        )

    def _targets(self) -> list[Example]:
        """Return rows whose reference is the start of a wanted output, exactly as the task LM would write it."""
        lm = self.lm
        if not (lm and lm.can.score_any_word):
            return []
        space = " " if " {mask}" in self.template.text() and not lm.can.chat else ""
        rows = sorted(self.train[:CLIMBED_ON], key=lambda row: len(row.text(self.template.slots or ["text"])))
        targets = []
        for row in rows[: max(len(rows) // 2, FEWEST_CLIMBED_ON)]:
            start = space + self.wanted_start(row).strip()[:SCORED_CHARACTERS]
            while lm.token_count(start) > MAX_WORD_TOKENS // 2:
                start = start[:-1]
            try:
                lm.word_key(start)
            except UserError:  # The tokenizer does not know its letters.
                continue
            targets.append(replace(row, reference=start))
        return [row for row in targets if row.reference]

    def _likelihoods(self, pairs: Sequence[Pair]) -> np.ndarray:
        """Return [pairs, 1]: how likely the task LM finds each row's reference. This needs no sampling."""
        assert self.lm is not None
        places = defaultdict(list)
        for index, (_, row) in enumerate(pairs):
            places[row.reference].append(index)
        scores = np.empty((len(pairs), 1))
        for target, indices in places.items():
            scores[indices] = self.lm.score([pairs[i][0].render(pairs[i][1]) for i in indices], [target])
        if not np.isfinite(scores).all():
            raise RunError("The task LM gave a NaN or infinite score. Check the model's weights.")
        return scores


class StyleTask(GenerationTask):
    """With `task=style`, a text is rewritten in another style, without parallel data (Deng et al. 2022)."""

    judge: StyleJudge
    # The quotes lead a model that only continues text to rewrite it.
    continuing_template = '{prompt} "{text}" "{mask}"'
    # Beside sampling and judging, a likelihood costs next to nothing.
    climbing_fraction = FRACTIONS["climbing to a rewrite"]

    def open_judge(self, settings: Settings, splits: Splits, pins: Mapping[str, str]) -> Judge:
        return StyleJudge.from_settings(settings.task, splits.styles, pins, pick_device(settings.device))

    def set_up(self, choices: Choices | None) -> None:
        """A judge is fitted now, so that the warning about a weak one comes before the search."""
        super().set_up(choices)
        self.judge.load(self.deadline)

    def wanted_start(self, row: Example) -> str:
        """A rewrite that starts as its input does tends to keep the content."""
        return " ".join(row.fields["text"].split()[:START_WORDS])


class CustomTask(GenerationTask):
    """With `task=custom`, the user's function rewards the prompt, the row and, if it asks for it, the output."""

    climbing_fraction = 0.0

    def open_judge(self, settings: Settings, splits: Splits, pins: Mapping[str, str]) -> Judge:
        return CustomReward(str(settings.task.reward))

    def excuses(self, error: Exception) -> bool:
        """The user's function may well fail on an empty prompt, which should not cost them the run."""
        return not isinstance(error, ServerDown)


GENERATION_TASKS = {"generate": GenerationTask, "style": StyleTask, "custom": CustomTask}


@dataclass(frozen=True)
class RandomPrompts:
    """This `PromptSource` draws another prompt for each row, evenly from a vocabulary."""

    template: Template
    length: int
    seed: int
    vocabulary: Vocabulary = field(compare=False)
    text: str = "(random prompts)"

    def for_rows(self, rows: Sequence[Example]) -> list[Prompt]:
        pieces = self.vocabulary.pieces
        drawn = torch.randint(len(pieces), (len(rows), self.length), generator=generator(self.seed, "baseline"))
        return [Prompt("".join(pieces[i] for i in each).strip(), self.template) for each in drawn.tolist()]

    def exported(self) -> dict[str, Any]:
        return {}


def open_generator(export: Export, prompt: PromptSource, lm: TaskLM | None, device: str | torch.device) -> Predictor:
    """Return the predictor that an export describes. It runs none of the user's code."""
    spec = export.generation
    assert spec is not None
    judge = StyleJudge.from_export(spec.style, pick_device(str(device))) if spec.style else None
    return TextGenerator(prompt, Generation(lm, spec, judge))


def generators(request: "EvalRequest") -> Iterator[Predictor]:
    """Yield the predictors that `promptopt eval` scores. Their models stay loaded until the last is done with."""
    # A prompt holds its demonstrations already, so no rows are set aside for them.
    settings = request.settings.having("prompt", shots=0)
    outputs = None
    if request.outputs:
        options = ReadOptions(settings.data)
        outputs = matching_lines(request.outputs, len(request.rows), f"{request.split} rows", options)
        for warning in options.remarks.warnings:
            log.warning(warning)
    kind = GENERATION_TASKS[settings.task.kind]
    with closing(kind(settings, request.splits, request.revisions, False, writes=outputs is None)) as task:
        texts = [""] if outputs else request.prompts or [export.prompt for export in request.exports]
        prompts: list[PromptSource] = [task.prompt(text) for text in texts]
        for prompt in prompts:
            task.check_room(prompt, request.rows[0])
        if outputs is None and request.prompts is None:
            if request.exports[0].policy:
                prompts = [exported_prompt(request.exports[0], pick_device(settings.device), task.template)]
            if request.changed("task_lm", "name"):
                prompts.append(task.prompt(""))
        for prompt in prompts:
            yield TextGenerator(prompt, task.generation, outputs)
            if task.lm:
                task.lm.usage.report(log.warning)
