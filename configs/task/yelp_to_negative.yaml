# @package _global_
# promptopt train task=yelp_to_negative data.dir=DATA/style/yelp
# Make positive restaurant reviews negative (Shen et al. 2017; rewrites by Li et al. 2018).
defaults:
  - style
  - _self_

task:
  name: yelp_to_negative
  source: positive
  target: negative
  judge: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  lowercase: true
  manual: "Rewrite this to be more negative:"
