# promptopt train task_lm=roberta-base
# Masked, 125M parameters.
name: FacebookAI/roberta-base
