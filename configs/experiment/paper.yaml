# @package _global_
# promptopt train experiment=paper task=sst2
# The recipe of RLPrompt (Deng et al. 2022): hours on a GPU.
defaults:
  - override /task_lm: roberta-large

task_lm:
  precision: fp32
policy_lm:
  hidden: 2048
  init: paper
  top_k: 256
prompt:
  length: 5
  tokens: all
  strip: false
learner:
  lr: 5.0e-5
  clip: 5.0
  reward_scale: 5.0
  final_reward_scale: null
  min_entropy: 0.0
  max_boost: 1.0
  target_rate: 0.001
  replay: 0
  updates: 1
search:
  prompts: 16
  examples: all
  propose: false
  race: 0.0
  validate_every: 10
  objective: gap
  lenient_start: false
budget:
  queries: null
  steps: 12000
