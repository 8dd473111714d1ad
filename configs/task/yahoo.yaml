# promptopt train task=yahoo
# Question topics, 10 classes (Zhang et al. 2015).
name: yahoo
labels: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
words: [culture, science, health, education, computer, sports, business, music, family, politics]
word_space: false
manual: 'Topic:'
folder: yahoo
hub:
  id: community-datasets/yahoo_answers_topics
  text: question_title
  label: topic
  values: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
