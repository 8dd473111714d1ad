# promptopt train task=sst2
# Film reviews, 2 classes (Socher et al. 2013).
name: sst2
labels: [0, 1]
words: [terrible, great]
manual: It was
folder: sst-2
hub:
  id: SetFit/sst2
  text: text
  label: label
  values: [0, 1]
