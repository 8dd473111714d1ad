# @package _global_
# promptopt train task=messages
# Bundled everyday messages and what each one does, model-written and model-labelled, with unlabelled ones.
task:
  name: messages
  words: names
  calibrate: true
  manual: This is a
  readers: []
prompt:
  style: words
data:
  train: ${promptopt_data:messages/train.csv}
  test: ${promptopt_data:messages/test.csv}
  unlabelled: ${promptopt_data:messages/unlabelled.csv}
