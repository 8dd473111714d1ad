"""`task=classify`: the prompt makes the task LM name the label of a text."""
