# @package _global_
# promptopt train task_lm=multilingual data.train=avis.csv
# Masked, 278M parameters, for about 100 languages, with an embedder and prompt words to match.
task_lm:
  name: FacebookAI/xlm-roberta-base
task:
  embedder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
prompt:
  tokens: task_lm
