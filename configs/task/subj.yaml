# promptopt train task=subj
# Subjective or objective, 2 classes (Pang and Lee 2004).
name: subj
labels: [0, 1]
words: [subjective, objective]
manual: This is
folder: subj
hub:
  id: SetFit/subj
  text: text
  label: label
  values: [1, 0]
