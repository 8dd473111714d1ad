# promptopt train task=sst5
# Film reviews, 5 classes (Socher et al. 2013).
name: sst5
labels: [0, 1, 2, 3, 4]
words: [terrible, bad, okay, good, great]
manual: It was
folder: sst-5
hub:
  id: SetFit/sst5
  text: text
  label: label
  values: [0, 1, 2, 3, 4]
