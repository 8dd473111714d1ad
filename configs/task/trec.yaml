# promptopt train task=trec
# Question types, 6 classes (Li and Roth 2002).
name: trec
labels: [0, 1, 2, 3, 4, 5]
words: [Description, Entity, Expression, Human, Location, Number]
manual: 'Type of question:'
folder: trec
hub:
  id: SetFit/TREC-QC
  text: text
  label: label_coarse_original
  values: [DESC, ENTY, ABBR, HUM, LOC, NUM]
