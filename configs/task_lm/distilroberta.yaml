# promptopt train task_lm=distilroberta
# Masked, 82M parameters.
name: distilbert/distilroberta-base
