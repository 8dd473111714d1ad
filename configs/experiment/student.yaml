# @package _global_
# promptopt train experiment=student data.teacher=RUN
# A small, fast classifier that imitates another run: a head over Flan-T5-small and MiniLM.
defaults:
  - fitted
  - override /task_lm: flan-t5-small
  - _self_

task:
  embedder: sentence-transformers/all-MiniLM-L6-v2
budget:
  steps: 0
