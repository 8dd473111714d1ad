# promptopt train task_lm=flan-t5-base
# Seq2seq, 248M parameters, tuned on instructions.
name: google/flan-t5-base
