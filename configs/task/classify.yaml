# promptopt train task=classify data.train=reviews.csv
# Your own labelled texts. A head is fitted to the task LM's answers.
name: classify
calibrate: auto
verbalizer: auto
