"""These choices precede the first step of a search with label words: layout, words, precision and vocabulary."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import scipy  # Its slow `stats` loads only when it is used.

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.models.model import Precision
from promptopt.prompts.prompt import LabelWords, Prompt, Template, layouts, listed_words
from promptopt.prompts.words import Vocabulary, Wording, is_plain_word
from promptopt.search.budget import FRACTIONS
from promptopt.search.evaluator import Evaluator, Objective
from promptopt.search.propose import cloze
from promptopt.search.propose.screening import Screening
from promptopt.search.propose.shortlist import Suggestions
from promptopt.search.sampling import LARGEST_MINIBATCH, generator
from promptopt.search.state import Choices
from promptopt.tasks.rewards import LabelReward, balanced_reward

if TYPE_CHECKING:
    from promptopt.tasks.words import WordTask

log = logging.getLogger(__name__)

# Vocabularies list their commonest words first.
TASK_LM_WORDS = 60_000
SCREENED_ON = 16
PROBED_ON = 128
# A layout is judged by the best few of this many likely prompts.
LAYOUT_PROBES = 8
BEST_PROBES = 3
# A lower precision is tried on this many prompts, and must keep fp32's order of their rewards.
PROBE_PROMPTS = 32
FEWEST_PROMPTS = 16
MIN_RANK_CORRELATION = 0.98
# Estimates themselves have a rank correlation of about 0.9 with exact scores, so they need less.
MIN_FOR_ESTIMATES = 0.9


def best_layout(task: "WordTask") -> Template:
    """Ties go to the user's own layout."""
    scores = {}
    size = max(len(task.given), min(task.budget.queries_for("layout"), PROBED_ON))
    for layout in layouts(task.given_template, not task.lm.can.fill_masks):
        task.template = layout
        if task.lm.can.fill_masks:
            vocabulary = _likely_words(task, task.given, size)
        else:
            vocabulary = _suggestions(task, task.given, size).vocabulary(task.width())
        probes = _sampled(task, vocabulary, LAYOUT_PROBES, "layout")
        verbalizer, _ = task.best_verbalizer(probes[0], size=size)
        # Automatic words are fitted on train, so the probes are judged on dev.
        objective = task.objective_of(Choices(words=listed_words(verbalizer.words), calibrate=bool(verbalizer.offsets)))
        scores[layout] = np.sort(task.evaluator.rewards(objective, probes, task.dev[:size]))[-BEST_PROBES:].mean()
    return max(scores, key=scores.__getitem__)


def first_words(task: "WordTask") -> Choices:
    if not task.finds_words and len(task.calibrations) == 1:
        return Choices(words=listed_words(task.given), calibrate=all(task.calibrations))
    # Good words depend on the prompt, and there is none yet. So the empty and the likeliest prompt stand in.
    probes = [""]
    if task.lm.can.fill_masks:
        probes.append(Wording(task.shortlist.prompt).enforce(_likely_words(task, task.given).likeliest()))
    tried = [(probe, *task.best_verbalizer(task.prompt(probe))) for probe in probes]
    probe, best, _ = max(tried, key=lambda each: each[2])
    return Choices(words=listed_words(best.words), calibrate=bool(best.offsets), seeded=[probe] if probe else [])


def choose_precisions(task: "WordTask", choices: Choices) -> None:
    """They are chosen by trying some prompts on the rows of one step, if the budget can pay for that."""
    if task.settings.task_lm.precision != "auto":
        choices.precision = task.settings.task_lm.precision
        return
    choices.precision = _faithful(task, choices, task.lm.can.lower_precisions, estimate=False)
    if choices.precision != "fp32":
        log.info("Searching in %s, which ranks prompts as fp32 does. Reported scores are in fp32.", choices.precision)
    elif task.estimates:
        choices.estimate_precision = _faithful(task, choices, task.lm.can.rough_precisions, estimate=True)


def proposed_vocabulary(task: "WordTask") -> Vocabulary:
    words = task.choices.words
    if not task.lm.can.fill_masks:
        rows = task.train[: min(len(words) * max(2, -(-SCREENED_ON // len(words))), LARGEST_MINIBATCH)]
        # The gap tells single words apart best. It counts twice: as it is, and with the word's bias taken out.
        rewards = [LabelReward(balanced_reward("gap"), list(words), float(x)) for x in (task.choices.calibrate, True)]
        screening = Screening(task.evaluator, task.exact_objective.question, rewards, task.template, rows)
        return screening.vocabulary(task.shortlist, task.width(), _suggestions(task, words, len(rows)))
    # A cloze holds only one word for each label, so it cannot compare labels that have several.
    if any(len(synonyms) > 1 for synonyms in words.values()):
        return _likely_words(task, words)
    groups = cloze.groups(task.searched, task.settings.seed, task.budget.queries_for("cloze"))
    return _cloze(task, words).telling(groups, task.width(cloze.WORDS))


def _cloze(task: "WordTask", answers: LabelWords) -> cloze.Cloze:
    prompt = task.shortlist.prompt
    if prompt.tokens == "task_lm":
        bans = Wording(prompt).bans
        words = [word for word in task.lm.whole_words()[:TASK_LM_WORDS] if is_plain_word(word) and not bans(word)]
    else:
        words = [word for word in task.lm.whole_words() if word in task.shortlist.words]
    return cloze.Cloze(task.evaluator, task.lm, task.template, answers, words, prompt.length)


def _likely_words(task: "WordTask", answers: LabelWords, count: int = PROBED_ON) -> Vocabulary:
    """Return the likeliest words in the prompt's place. Unlike the telling ones, they suit other label words."""
    rows = task.train[: min(count, max(1, task.budget.queries_for("likely words")))]
    return _cloze(task, answers).likely(rows, task.width())


def _suggestions(task: "WordTask", answers: LabelWords, count: int) -> Suggestions:
    return task.shortlist.before([each[0] for each in answers.values()], task.train[:count])


def _sampled(task: "WordTask", vocabulary: Vocabulary, count: int, purpose: str) -> list[Prompt]:
    texts, _ = task.shortlist.policy(vocabulary).sample(count, generator(task.settings.seed, purpose))
    return [task.prompt(text) for text in texts]


def _faithful(task: "WordTask", choices: Choices, lower: Sequence[Precision], estimate: bool) -> Precision:
    rows = task.minibatches[0]
    is_affordable = PROBE_PROMPTS * len(rows) <= FRACTIONS["precision"] * task.budget.max_queries
    if not (lower and is_affordable and task.searches):
        return "fp32"
    with task.deadline.attempt(None, 2 * FRACTIONS["precision"]):
        prompts = list(dict.fromkeys(_sampled(task, task.shortlist.vocabulary(), PROBE_PROMPTS, "precision")))
        objective_in = partial(task.objective_of, choices, estimate=estimate)
        return first_faithful(task.evaluator, objective_in, lower, prompts, rows)
    return "fp32"


def first_faithful(
    evaluator: Evaluator,
    objective_in: Callable[[Precision], Objective],
    precisions: Sequence[Precision],
    prompts: Sequence[Prompt],
    rows: Sequence[Example],
) -> Precision:
    """Return the first of `precisions` whose rewards for these prompts keep fp32's order, or else fp32."""
    pairs = [(prompt, row) for prompt in prompts for row in rows]

    def rewards(precision: Precision) -> list[float]:
        objective = objective_in(precision)
        scores = objective.question(pairs)
        return [objective.reward(each, rows) for each in np.split(scores, len(prompts))]

    exact = rewards("fp32")
    evaluator.budget.spend(len(pairs))
    least = MIN_FOR_ESTIMATES if objective_in("fp32").is_estimate else MIN_RANK_CORRELATION
    for precision in precisions if len(prompts) >= FEWEST_PROMPTS else []:
        try:
            if scipy.stats.spearmanr(exact, rewards(precision)).statistic >= least:
                return precision
        except RunError:  # It overflowed.
            continue
    return "fp32"
