# promptopt train task=multilabel data.train=requests.csv
# Your own texts, each with several labels or none.
name: multilabel
kind: multilabel
verbalizer: fitted
