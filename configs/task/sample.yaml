# @package _global_
# promptopt train task=sample
# Bundled customer opinions, model-written and model-labelled.
task:
  name: sample
  labels: [negative, positive]
  words: [terrible, great]
  manual: It was
data:
  shots: 16
budget:
  queries: 6000
