# promptopt train task=yelp2
# Business reviews, 2 classes (Zhang et al. 2015).
name: yelp2
labels: [0, 1]
words: [terrible, great]
manual: It was
folder: yelp-2
hub:
  id: fancyzhx/yelp_polarity
  text: text
  label: label
  values: [0, 1]
