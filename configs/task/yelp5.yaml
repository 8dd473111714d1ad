# promptopt train task=yelp5
# Business reviews, 5 classes (Zhang et al. 2015).
name: yelp5
labels: [0, 1, 2, 3, 4]
words: [terrible, bad, okay, good, great]
manual: It was
folder: yelp-5
hub:
  id: Yelp/yelp_review_full
  text: text
  label: label
  values: [0, 1, 2, 3, 4]
