# promptopt train task_lm=roberta-large
# Masked, 355M parameters: the paper's model.
name: FacebookAI/roberta-large
