# @package _global_
# promptopt train task=sst2 experiment=fitted
# A fitted head, which then teaches a text prompt with learner=fitted_q. task=classify picks it by itself.
defaults:
  - taught
  - _self_

task:
  verbalizer: fitted
budget:
  patience: 40
