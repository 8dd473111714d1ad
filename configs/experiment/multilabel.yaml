# @package _global_
# promptopt train task=multilabel data.train=requests.csv
# A head with a threshold for each label and no search, which task=multilabel picks by itself.
task:
  verbalizer: fitted
budget:
  steps: 0
