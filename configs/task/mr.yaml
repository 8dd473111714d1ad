# promptopt train task=mr
# Film reviews, 2 classes (Pang and Lee 2005).
name: mr
labels: [0, 1]
words: [terrible, great]
manual: It was
folder: mr
hub:
  id: cornell-movie-review-data/rotten_tomatoes
  text: text
  label: label
  values: [0, 1]
