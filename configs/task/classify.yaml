# promptopt train task=classify data.train=reviews.csv
# Your own labelled texts. Label words and calibration are chosen on dev.
name: classify
calibrate: auto
