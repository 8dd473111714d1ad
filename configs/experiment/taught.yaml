# @package _global_
# promptopt train task=sst2 experiment=taught data.unlabelled=texts.csv
# Many cheap steps of learner=fitted_q, on rows that a classifier has labelled. Label words with data.unlabelled pick it by themselves.
defaults:
  - override /learner: fitted_q

task:
  verbalizer: words
search:
  race: 0.12
  estimate: true
  lenient_start: false
