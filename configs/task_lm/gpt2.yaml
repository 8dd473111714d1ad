# promptopt train task_lm=gpt2
# Causal, 124M parameters.
name: openai-community/gpt2
