# @package _global_
# promptopt train task=shakespeare_to_modern data.dir=DATA/style/shakespeare
# From Shakespeare to modern English, with a judge fitted on the examples (Xu et al. 2012).
defaults:
  - style
  - _self_

task:
  name: shakespeare_to_modern
  source: "0"
  target: "1"
  manual: "Rewrite this as modern English:"
