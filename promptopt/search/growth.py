"""Growing the vocabulary during the search, with words that a masked model expects to raise the reward.

By Bayes' rule, p(label | text, word) is proportional to p(word | text, label) p(label | text). So blanking one word
of a prompt and writing in each label in turn estimates, for every word at once, the scores with that word in its place.
"""

import numpy as np
import torch

from promptopt.policy.policy import Policy, Vocabulary
from promptopt.search.problem import Problem
from promptopt.search.sampling import Minibatches
from promptopt.search.scorer import Scorer
from promptopt.search.starting import OUT_OF_PLACE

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
        # The most queries that a round takes.
        self.cost = (classes + 1) * self._batches.size

    def due(self, rounds: int, progress: float) -> bool:
        return bool(self._words) and rounds < ROUNDS and progress >= LAST_ROUND_AT * rounds / (ROUNDS - 1)

    def grown(self, policy: Policy, rounds: int) -> Vocabulary:
        """The vocabulary with new words for one position of the greedy prompt. Positions take turns, last first."""
        pieces, old = policy.greedy_pieces(), policy.vocabulary
        position = -1 - rounds % len(pieces)
        if pieces[position] not in self._words:
            return old
        chosen = self._promising(pieces, position % len(pieces), rounds)
        words = list(dict.fromkeys([*old.pieces, *chosen]))
        before = torch.zeros(len(pieces), len(old.pieces)) if old.prior is None else old.prior
        shares = torch.nn.functional.pad(before.softmax(-1), (0, len(words) - len(old.pieces)))
        shares[position] *= 1 - NEW_SHARE
        shares[position, [words.index(word) for word in chosen]] += NEW_SHARE / len(chosen)
        return Vocabulary(words, shares.log().clamp(min=OUT_OF_PLACE))

    def _promising(self, pieces: list[str], position: int, rounds: int) -> list[str]:
        task, examples = self._task, self._batches[rounds]
        before, after = "".join(pieces[:position]).strip(), "".join(pieces[position + 1 :])
        (scores,) = self._scorer.scores(["".join(pieces).strip()], examples)
        blanked = [task.cloze(example, label, 1, before, after) for example in examples for label in task.words]
        self._scorer.budget.spend(len(blanked))
        log_probs = task.lm.fill(blanked, self._words).reshape(*scores.shape, -1)  # [examples, labels, words]
        plausibility = log_probs[np.arange(len(examples)), task.truth(examples)].mean(0)
        candidates = np.argsort(-plausibility, kind="stable")[:PLAUSIBLE_WORDS]
        without = scores - log_probs[..., self._words.index(pieces[position])]
        rewards = np.array([task.reward(without + log_probs[..., word], examples) for word in candidates])
        return [self._words[word] for word in candidates[np.argsort(-rewards, kind="stable")[:NEW_WORDS]]]
