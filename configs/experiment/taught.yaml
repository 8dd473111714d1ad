# @package _global_
# promptopt train task=sst2 experiment=taught data.unlabelled=texts.csv
# Many cheap steps on rows that a classifier has labelled. Label words with data.unlabelled pick it by themselves.
learner:
  critic: true
search:
  race: 0.12
  estimate: true
  lenient_start: false
