# @package _global_
# promptopt train task=yelp_to_positive data.dir=DATA/style/yelp
# Make negative restaurant reviews positive (Shen et al. 2017; rewrites by Li et al. 2018).
defaults:
  - style
  - _self_

task:
  name: yelp_to_positive
  source: negative
  target: positive
  judge: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  lowercase: true
  manual: "Rewrite this to be more positive:"
