# promptopt train tracker=wandb
# Weights & Biases.
name: wandb
