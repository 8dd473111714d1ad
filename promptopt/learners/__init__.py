"""Rules that update the adaptor from detached rewards."""

from promptopt.learners.base import Learner
from promptopt.learners.ppo import PPO
from promptopt.learners.reinforce import Reinforce
from promptopt.learners.soft_q import SoftQ

LEARNERS: dict[str, type[Learner]] = {"sql": SoftQ, "reinforce": Reinforce, "ppo": PPO, "random": Learner}
