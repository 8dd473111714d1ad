"""A learner and a classification reward to try in place of the built-in ones."""

import numpy as np

import promptopt


class BestOfBatch(promptopt.Learner):
    """It makes the best quarter of each step's prompts more likely, as the cross-entropy method does."""

    def update(self, rollout, rewards, progress, generator):
        log_probs = self.policy.logits(rollout).log_softmax(-1).gather(-1, rollout.actions[..., None])
        best = rewards.topk(max(1, len(rewards) // 4)).indices
        return self.descend(-log_probs[best].mean())


def worst_class(scores: np.ndarray, labels: np.ndarray) -> float:
    """The mean probability of the right label, in the class where it is lowest."""
    probabilities = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    return 100 * min(probabilities[labels == label, label].mean() for label in set(labels))
