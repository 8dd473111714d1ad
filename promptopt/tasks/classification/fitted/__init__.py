"""Classification with a fitted verbalizer: a linear head on the task LM's state at the answer."""
