# promptopt train task_lm=modernbert
# Masked, 150M parameters.
name: answerdotai/ModernBERT-base
