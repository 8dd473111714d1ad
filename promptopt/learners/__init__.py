"""Rules that update the adaptor from detached rewards."""

from promptopt import user_code
from promptopt.errors import UserError
from promptopt.learners.base import Learner
from promptopt.learners.fitted_q import FittedQ
from promptopt.learners.ppo import PPO
from promptopt.learners.reinforce import Reinforce
from promptopt.learners.soft_q import SoftQ

LEARNERS: dict[str, type[Learner]] = {"sql": SoftQ, "reinforce": Reinforce, "ppo": PPO, "random": Learner}


def learner_class(name: str, critic: bool = False) -> type[Learner]:
    """One of ours, or the user's own as `file.py:Class`. Only soft Q-learning has a critic."""
    if name == "sql" and critic:
        return FittedQ
    found = LEARNERS.get(name) or user_code.find("learner.name", name, "class")
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise UserError(f"learner.name={name} must be a subclass of promptopt.Learner.")
    return found
