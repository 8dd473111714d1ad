# promptopt train task_lm=flan-t5-small
# Seq2seq, 77M parameters, tuned on instructions.
name: google/flan-t5-small
