"""Growing the vocabulary during the search, with words that a masked model expects to raise the reward.

By Bayes' rule, p(label | text, word) is proportional to p(word | text, label) p(label | text). So blanking one word
of a prompt and writing in each label in turn estimates, for every word at once, the scores with that word in its place.
"""

from collections.abc import Callable

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.models.interface import Input
from promptopt.policy.policy import Policy, Vocabulary
from promptopt.search.problem import Problem
from promptopt.search.sampling import Minibatches
from promptopt.search.scorer import Scorer
from promptopt.search.starting import OUT_OF_PLACE
from promptopt.search.state import History

ROUNDS = 12
# Words that come later than this share of the search would hardly be tried.
LAST_ROUND_AT = 0.85
FEWEST_EXAMPLES, MOST_EXAMPLES = 8, 48
# Estimates are sound only for words that could stand in the blank at all.
PLAUSIBLE_WORDS = 2000
NEW_WORDS = 12
# The share of a position's prior that goes to its new words.
NEW_SHARE = 0.5


class Growth:
    def __init__(self, problem: Problem, scorer: Scorer) -> None:
        self._scorer = scorer
        self._task = task = scorer.task
        search, classes = problem.settings.search, len(task.words)
        size = min(int(search.growth * scorer.budget.nominal / ROUNDS / (classes + 1)), MOST_EXAMPLES)
        size -= size % classes
        # With synonyms, no one word stands for its label.
        applies = task.lm.kind == "masked" and all(len(synonyms) == 1 for synonyms in task.words.values())
        applies = applies and search.propose and not problem.prompt.fluent and size >= FEWEST_EXAMPLES
        self._words = [word for word in task.lm.whole_words() if word in problem.backbone.words] if applies else []
        self._batches = Minibatches(problem.splits.train, max(size, 1), problem.settings.seed)

    def due(self, history: History, progress: float) -> bool:
        rounds = len(history.growth_steps)
        on_time = rounds < ROUNDS and progress >= LAST_ROUND_AT * rounds / (ROUNDS - 1)
        return bool(self._words) and on_time and history.step not in history.growth_steps

    def grow(self, policy: Policy, history: History, too_costly: Callable[[int], object]) -> None:
        """Add words for one position of the greedy prompt. Positions take turns, from the last."""
        task, scorer = self._task, self._scorer
        pieces, examples = policy.greedy_pieces(), self._batches[len(history.growth_steps)]
        prompt, position = "".join(pieces).strip(), (-1 - len(history.growth_steps)) % len(pieces)
        before, word, after = "".join(pieces[:position]).strip(), pieces[position], "".join(pieces[position + 1 :])
        blanked = [task.cloze(example, label, 1, before, after) for example in examples for label in task.words]
        if too_costly(scorer.cost([prompt], examples) + len(blanked)):
            return
        if word not in self._words:
            history.growth_steps.append(history.step)
            return
        (scores,) = scorer.scores([prompt], examples)
        question = ["growth", PLAUSIBLE_WORDS, NEW_WORDS, blanked, word, self._words, task.calibrate]
        question += [task.truth(examples).tolist(), scores.tolist()]
        chosen = task.lm.recall(question, lambda: self._promising(blanked, word, scores, examples))
        vocabulary = _with_words(policy, position, [self._words[int(index)] for index in chosen])
        with holding():
            scorer.budget.spend(len(blanked))
            history.growth_steps.append(history.step)
            history.grown += vocabulary.pieces[len(policy.vocabulary.pieces) :]
            policy.use(vocabulary)

    def _promising(self, blanked: list[Input], word: str, scores: np.ndarray, examples: list[Example]) -> np.ndarray:
        """The indices of the best replacements for `word`, with which the prompt had these scores."""
        task = self._task
        log_probs = task.lm.fill(blanked, self._words).reshape(*scores.shape, -1)  # [examples, labels, words]
        plausibility = log_probs[np.arange(len(examples)), task.truth(examples)].mean(0)
        candidates = np.argsort(-plausibility, kind="stable")[:PLAUSIBLE_WORDS]
        without = scores - log_probs[..., self._words.index(word)]
        rewards = task.rewards(without + np.moveaxis(log_probs[..., candidates], -1, 0), examples)
        return candidates[np.argsort(-rewards, kind="stable")[:NEW_WORDS]]


def _with_words(policy: Policy, position: int, chosen: list[str]) -> Vocabulary:
    old = policy.vocabulary
    assert old.prior is not None
    words = list(dict.fromkeys([*old.pieces, *chosen]))
    shares = torch.nn.functional.pad(old.prior.softmax(-1), (0, len(words) - len(old.pieces)))
    shares[position] *= 1 - NEW_SHARE
    shares[position, [words.index(word) for word in chosen]] += NEW_SHARE / len(chosen)
    return Vocabulary(words, shares.log().clamp(min=OUT_OF_PLACE))
