# promptopt train task_lm=nli data.train=reviews.csv
# Entailment, 184M parameters. The prompt is the hypothesis, and each label takes a pass.
name: MoritzLaurer/deberta-v3-base-zeroshot-v2.0
