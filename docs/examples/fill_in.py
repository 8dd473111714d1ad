"""It stands in for you in the guide, by copying labels from tickets.csv into a file that `suggest` wrote."""

import csv
import sys
from pathlib import Path

with Path("tickets.csv").open(encoding="utf-8", newline="") as file:
    labels = dict(map(tuple, csv.reader(file)))
with Path(sys.argv[1]).open(encoding="utf-8", newline="") as file:
    rows = [(text, labels[text]) for text, *_ in csv.reader(file)]
with Path(sys.argv[1]).open("w", encoding="utf-8", newline="") as file:
    csv.writer(file).writerows(rows)
