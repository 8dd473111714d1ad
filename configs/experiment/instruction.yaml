# @package _global_
# promptopt train task_lm=smollm2-instruct experiment=instruction
# The search for a readable instruction, which Flan-T5 gets by itself, as does task=generate on a chat model.
task:
  calibrate: false
policy_lm:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
prompt:
  style: instruction
  length: 48
search:
  prompts: 6
  examples: 12
  race: 0.45
learner:
  min_entropy: 0.0
budget:
  queries: 1200
