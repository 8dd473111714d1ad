# @package _global_
# promptopt train task=custom task.reward=file.py:function
# Your own reward function, with or without data or a task LM.
defaults:
  - override /task_lm: distilgpt2

task:
  name: custom
  kind: custom
data:
  max_test: 500
search:
  prompts: 16
  examples: 8
  race: 0.25
learner:
  max_boost: 1.0
