"""Classification by instruction: the label is whichever one the task LM names in its reply."""
