# @package _global_
# promptopt train task=sst2 experiment=fitted
# The search for a fitted verbalizer, which task=classify picks by itself.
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
