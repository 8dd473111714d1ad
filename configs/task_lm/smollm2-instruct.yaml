# promptopt train task_lm=smollm2-instruct
# SmolLM2 tuned for chat, 135M parameters, used through its chat template.
name: HuggingFaceTB/SmolLM2-135M-Instruct
