# @package _global_
# promptopt train task=messages task_lm=smollm2-instruct experiment=chat
# Examples, a logit bias and learned opening words around your messages. A chat model gets it by itself.
defaults:
  - override /learner: fitted_q
task:
  verbalizer: words
task_lm:
  chat: true
  max_length: 2048
  # This holds the keys and values of the rows that the search meets again and again.
  prefix_cache_mb: 640
prompt:
  style: chat
  shots: 12
search:
  prompts: 24
  race: 0.15
  estimate: true
  lenient_start: false
budget:
  queries: 4000
