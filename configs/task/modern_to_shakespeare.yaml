# @package _global_
# promptopt train task=modern_to_shakespeare data.dir=DATA/style/shakespeare
# From modern English to Shakespeare, with a judge fitted on the examples (Xu et al. 2012).
defaults:
  - style
  - _self_

task:
  name: modern_to_shakespeare
  source: "1"
  target: "0"
  manual: "Rewrite this as Shakespeare:"
