# promptopt train task_lm=distilgpt2
# Causal, 82M parameters.
name: distilbert/distilgpt2
