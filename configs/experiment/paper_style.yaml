# @package _global_
# promptopt train experiment=paper task=yelp_to_positive
# The paper's recipe for style transfer, which experiment=paper picks for those tasks.
task:
  samples: 32
  groups: 4
  top_k: 10
  content_model: FacebookAI/roberta-large
policy_lm:
  hidden: 2048
  init: paper
  top_k: 50
  logit_bias: -10.0
prompt:
  length: 5
  tokens: all
  strip: false
learner:
  lr: 5.0e-5
  reward_scale: 100.0
  reward_shift: -20.0
  final_reward_scale: null
  min_entropy: 0.0
  replay: 0
  updates: 1
search:
  prompts: 4
  examples: 2
  shared: false
  propose: false
  race: 0.0
  validate_every: 50
budget:
  queries: null
  steps: 12000
