# promptopt train task_lm=smollm2
# Causal, 135M parameters, of the Llama family.
name: HuggingFaceTB/SmolLM2-135M
