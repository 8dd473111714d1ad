# @package _global_
# promptopt train task=generate data.train=questions.csv
# Your own inputs and reference outputs, such as questions and answers.
defaults:
  - override /task_lm: flan-t5-small

task:
  name: generate
  kind: generate
data:
  max_test: 500
search:
  prompts: 16
  examples: 8
  words: 12
  race: 0.25
learner:
  min_entropy: 0.7
  max_boost: 1.0
budget:
  queries: 6000
