# promptopt train KEY=VALUE ...
# Every key is explained in docs/configuration.md.
defaults:
  - _self_
  - task_lm: distilroberta
  - learner: sql
  - tracker: none
  - workers: none
  - proposer: none
  - task: sample
  - experiment: null

task:
  name: classify
  template: null
  masked_template: null
  manual: null
  labels: null
  words: null
  word_space: true
  calibrate: false
  verbalizer: words
  embedder: auto
  readers: auto
  effort: balanced
  question: null
  shares: auto
  description: null
  descriptions: null
  folder: null
  hub: null
  kind: classify
  samples: 1
  groups: 1
  top_k: 1
  stop: null
  max_new_tokens: null
  lowercase: false
  target: null
  source: null
  judge: null
  judge_label: null
  content_model: distilbert/distilroberta-base
  fluency_model: null
  fluency_label: null
  perplexity_model: distilbert/distilgpt2
  metric: token_f1
  reward: null

data:
  dir: null
  train: null
  dev: null
  test: null
  unlabelled: null
  teacher: null
  hub: null
  root: null
  split: null
  text: null
  label: null
  reference: null
  header: null
  encoding: null
  separator: null
  quote: double
  no_label: null
  shots: null
  seed: 0
  max_test: 2500

task_lm:
  revision: null
  max_length: 512
  precision: auto
  batch_tokens: null
  prefix_cache_mb: 512
  chat: auto
  url: null
  logprobs: auto
  concurrency: 8
  timeout: 60
  retries: 6
  extra: {}

policy_lm:
  name: distilbert/distilgpt2
  revision: null
  hidden: 256
  init: zero
  top_k: null
  context: null
  logit_bias: 0.0
  adaptor: mlp
  gradient_checkpointing: false

proposer:
  url: null
  name: null
  extra: {}

prompt:
  style: auto
  shots: 0
  length: 4
  tokens: words
  fluent: false
  strip: true
  mode: single
  init: null
  banned: null
  required: null

learner:
  lr: 1.5e-4
  schedule: constant
  plateau_steps: 10
  clip: 5.0
  reward_scale: 1.0
  final_reward_scale: null
  reward_shift: 0.0
  min_entropy: 2.0
  max_boost: 1.0
  target_rate: 0.001
  critic: false
  replay: 0
  updates: 1
  entropy_bonus: 0.0
  epochs: 4
  minibatch: 8
  clip_range: 0.2
  value_weight: 0.5
  gae_lambda: 0.95
  kl_weight: 0.25
  kl_target: null

search:
  prompts: 24
  examples: auto
  propose: true
  words: auto
  race: 0.2
  validate_every: 10
  layouts: false
  shared: true
  objective: brier
  lenient_start: true
  estimate: false

budget:
  queries: auto
  minutes: null
  steps: null
  patience: null
  tokens: null

cache:
  enabled: true
  dir: null
  max_mb: 256

run:
  dir: null
  checkpoint_seconds: 15

tracker:
  project: promptopt

workers:
  count: null
  threads: null
  address: null

seed: 0
device: auto
