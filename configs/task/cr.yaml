# promptopt train task=cr
# Product reviews, 2 classes (Hu and Liu 2004).
name: cr
labels: [0, 1]
words: [terrible, great]
manual: It was
folder: cr
hub:
  id: SetFit/CR
  text: text
  label: label
  values: [0, 1]
