# @package _global_
# promptopt train task=style data.train=texts.csv task.target=formal
# Rewrite your own texts in another style.
defaults:
  - override /task_lm: distilgpt2

task:
  name: style
  kind: style
  samples: 16
  top_k: 10
prompt:
  length: 5
data:
  max_test: 200
search:
  prompts: 8
  examples: 2
  words: 8
  race: 0.14
learner:
  min_entropy: 0.7
  max_boost: 1.0
budget:
  queries: 3000
