"""Time one step of the instruction policy, and measure the process's peak memory.

    python scripts/benchmarks/lora.py [policy_lm.adaptor=lora] [policy_lm.gradient_checkpointing=true]

No task LM is loaded, and the rewards are made up.
"""

import resource
import sys
import time

import torch

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.learners import learner_class
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.policy.instruction_policy import InstructionPolicy
from promptopt.prompts.instructions import Brief, Parts, Shown

LABELS = ["negative", "positive"]
EXAMPLES = [Shown("The parcel came two weeks late, and nobody answered my emails about it.", "negative")] * 3

settings = compose(from_arguments(["prompt.style=instruction", *sys.argv[1:]]))
backbone, random = Backbone(find_backbone(settings.policy_lm.name, None), torch.device("cpu")), torch.Generator()
policy = InstructionPolicy(backbone, Parts(LABELS), settings.policy_lm, settings.prompt, random)
learner = learner_class(settings.learner.name)(policy, settings.learner)

started = time.process_time()
_, rollout = policy.sample(settings.search.prompts, random, [Brief(None, "Judge it.", LABELS, EXAMPLES).text()])
sampled = time.process_time()
learner.update(rollout, torch.arange(float(settings.search.prompts)), 0.0, random)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"Sampling {sampled - started:.1f} s, update {time.process_time() - sampled:.1f} s of CPU, peak {peak:.1f} GB")
