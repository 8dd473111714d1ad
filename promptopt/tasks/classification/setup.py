"""The choices that precede a classification run's first step: its layout, label words, precision and vocabulary."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from promptopt.models.interface import Abilities, Precision, TaskLM
from promptopt.prompts.prompt import LabelWords, Prompt, Template, layouts, listed_words
from promptopt.prompts.words import Vocabulary, Wording, is_plain_word
from promptopt.search.budget import SHARES
from promptopt.search.context import Context
from promptopt.search.evaluator import Objective, Question
from promptopt.search.proposal import Suggestions
from promptopt.search.sampling import LARGEST_MINIBATCH, generator
from promptopt.search.screening import Screening
from promptopt.search.state import Setup
from promptopt.tasks.classification import cloze
from promptopt.tasks.classification.precision import PROBE_PROMPTS, first_faithful
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.rewards import LabelReward, RewardFunction, balanced_reward
from promptopt.tasks.classification.verbalizers import VerbalizerChooser, VerbalizerOptions

log = logging.getLogger(__name__)

# Vocabularies list their commonest words first.
TASK_LM_WORDS = 60_000
SCREENED_ON, PROBED_ON = 16, 128
# Words and offsets are fitted on at most this many rows. Beside cheap steps, exact queries are dear.
CHOSEN_ON, CHOSEN_ON_BESIDE_ESTIMATES = 512, 128
LAYOUT_PROBES, BEST_PROBES = 8, 3


@dataclass(frozen=True)
class Classification:
    """A run's loaded task LM, with the template, the verbalizers and the reward that its settings give."""

    context: Context
    lm: TaskLM
    can: Abilities
    template: Template
    options: VerbalizerOptions
    reward_function: RewardFunction

    def reward(self, calibrate: bool) -> LabelReward:
        return LabelReward(self.reward_function, self.context.splits.labels, float(calibrate))

    def chooser(self) -> VerbalizerChooser:
        """A run makes up to three choices, which together take at most a seventh of a usual budget."""
        context = self.context
        # Without steps, the choices have the budget to themselves.
        affordable = context.budget.share(
            "label words without steps" if context.settings.budget.steps == 0 else "label words"
        )
        size = max(
            len(context.splits.labels),
            min(affordable, CHOSEN_ON_BESIDE_ESTIMATES if context.settings.search.estimate else CHOSEN_ON),
        )
        train, dev = context.train[:size], context.dev[: (size + 1) // 2]
        return VerbalizerChooser(context.evaluator, self.lm, self.options, train, dev, context.shares)

    def set_up(self) -> Setup:
        """Every choice but the vocabulary. Ties between layouts go to the user's own."""
        if not self.context.settings.search.layouts:
            return self.with_precisions(self._choose_words())
        laid_out = [replace(self, template=each) for each in layouts(self.template, not self.can.fill_masks)]
        best = max(laid_out, key=Classification._layout_score)
        return best.with_precisions(best._choose_words()).model_copy(update={"template": best.template.text()})

    def propose(self, words: LabelWords, question: Question, calibrate: bool) -> Vocabulary:
        context = self.context
        if not self.can.fill_masks:
            classes = len(words)
            rows = context.train[: min(classes * max(2, -(-SCREENED_ON // classes)), LARGEST_MINIBATCH)]
            # The gap tells single words apart best. It counts twice: as it is, and with the word's bias taken out.
            rewards = [LabelReward(balanced_reward("gap"), list(words), share) for share in (float(calibrate), 1.0)]
            screening = Screening(context.evaluator, question, rewards, self.template, rows)
            return screening.vocabulary(context.proposer, context.width(), self._suggestions(words, len(rows)))
        # A cloze holds only one word for each label, so it cannot compare labels that have several.
        if any(len(synonyms) > 1 for synonyms in words.values()):
            return self._likely_words(words)
        groups = cloze.groups(context.searched, context.settings.seed, context.budget.share("cloze"))
        return self._cloze(words).telling(groups, context.width(cloze.WORDS))

    def _cloze(self, words: LabelWords) -> cloze.Cloze:
        evaluator, proposer = self.context.evaluator, self.context.proposer
        return cloze.Cloze(evaluator, self.lm, self.template, words, self.prompt_words(), proposer.prompt.length)

    def prompt_words(self) -> list[str]:
        """The task LM's words that a prompt may use."""
        proposer, words = self.context.proposer, self.lm.whole_words()
        if proposer.prompt.tokens != "task_lm":
            return [word for word in words if word in proposer.words]
        bans = Wording(proposer.prompt).bans
        return [word for word in words[:TASK_LM_WORDS] if is_plain_word(word) and not bans(word)]

    def _likely_words(self, words: LabelWords, count: int = PROBED_ON) -> Vocabulary:
        """The words that are likeliest in the prompt's place. Unlike the telling ones, they suit other label words."""
        context = self.context
        rows = context.train[: min(count, max(1, context.budget.share("likely words")))]
        return self._cloze(words).likely(rows, context.width())

    def _suggestions(self, words: LabelWords, count: int) -> Suggestions:
        return self.context.proposer.before([each[0] for each in words.values()], self.context.train[:count])

    def _sampled(self, vocabulary: Vocabulary, count: int, purpose: str) -> list[Prompt]:
        random = generator(self.context.settings.seed, purpose)
        texts, _ = self.context.proposer.policy(vocabulary).sample(count, random)
        return [Prompt(text, self.template) for text in texts]

    def _layout_score(self) -> float:
        """The reward of a few likely prompts in this layout, for about a twentieth of the budget."""
        context, words = self.context, self.options.given
        size = max(len(words), min(context.budget.share("layout"), 128))
        if self.can.fill_masks:
            vocabulary = self._likely_words(words, size)
        else:
            vocabulary = self._suggestions(words, size).vocabulary(context.width())
        probes, dev = self._sampled(vocabulary, LAYOUT_PROBES, "layout"), context.dev[:size]
        verbalizer, _ = replace(self.chooser(), train=context.train[:size], dev=dev).choose(probes[0])
        # Automatic words are fitted on train, so the probes are judged on dev.
        objective = Objective(LabelScores(self.lm, verbalizer.words), self.reward(verbalizer.offsets is not None))
        return float(np.sort(context.evaluator.rewards(objective, probes, dev))[-BEST_PROBES:].mean())

    def _choose_words(self) -> Setup:
        options = self.options
        if not options.automatic and len(options.calibrate) == 1:
            return Setup(words=listed_words(options.given), calibrate=all(options.calibrate))
        # Good words depend on the prompt, and there is none yet. So the empty and the likeliest prompt stand in.
        probes = [""]
        if self.can.fill_masks:
            probes.append(Wording(self.context.proposer.prompt).enforce(self._likely_words(options.given).likeliest()))
        tried = [(probe, *self.chooser().choose(Prompt(probe, self.template))) for probe in probes]
        probe, best, _ = max(tried, key=lambda each: each[2])
        return Setup(
            words=listed_words(best.words), calibrate=best.offsets is not None, seeded=[probe] if probe else []
        )

    def with_precisions(self, setup: Setup) -> Setup:
        """They are chosen by trying some prompts on the rows of one step, if the budget can pay for that."""
        settings = self.context.settings
        if settings.task_lm.precision != "auto":
            return setup.model_copy(update={"precision": settings.task_lm.precision})
        exact, rough = self._faithful(setup, self.can.lower_precisions, estimate=False), None
        if exact != "fp32":
            log.info("Searching in %s, which ranks prompts as fp32 does. Reported scores are in fp32.", exact)
        elif settings.search.estimate and self.can.fill_masks:
            rough = self._faithful(setup, self.can.rough_precisions, estimate=True)
        return setup.model_copy(update={"precision": exact, "estimate_precision": rough})

    def _faithful(self, setup: Setup, lower: Sequence[Precision], estimate: bool) -> Precision:
        context, rows = self.context, self.context.minibatches[0]
        affordable = PROBE_PROMPTS * len(rows) <= float(SHARES["precision"]) * context.budget.max_queries
        if not (lower and affordable) or context.settings.budget.steps == 0:
            return "fp32"
        prompts = list(dict.fromkeys(self._sampled(context.proposer.vocabulary(), PROBE_PROMPTS, "precision")))
        question, reward = LabelScores(self.lm, setup.words, estimate=estimate), self.reward(setup.calibrate)
        return first_faithful(context.evaluator, question, reward, lower, prompts, rows)
