"""Learning-rate schedules. They depend only on what a checkpoint already holds."""

import math

from promptopt.settings import LearnerSettings


def learning_rate(settings: LearnerSettings, progress: float, plateaus: int) -> float:
    """`progress` runs from 0 at the first step to 1 at the last. `plateaus` counts the reward's stalls so far."""
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "plateau": 0.5**plateaus,
    }
    return settings.lr * factors[settings.schedule]
