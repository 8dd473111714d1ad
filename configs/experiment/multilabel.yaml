# @package _global_
# promptopt train task=multilabel data.train=requests.csv
# The search by leave-one-out scores, which task=multilabel picks by itself.
task:
  verbalizer: fitted
prompt:
  length: 3
search:
  prompts: 6
  examples: 24
  race: 0.4
budget:
  queries: 4000
