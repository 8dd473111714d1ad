"""`task=generate`, and what it shares with the other kinds of task that judge generated text."""
