# promptopt train task=agnews
# News topics, 4 classes (Zhang et al. 2015).
name: agnews
labels: [0, 1, 2, 3]
words: [World, Sports, Business, Tech]
word_space: false
masked_template: '{mask} {prompt} {text}'
manual: 'News:'
folder: agnews
hub:
  id: fancyzhx/ag_news
  text: text
  label: label
  values: [0, 1, 2, 3]
