"""Proposal, the sample-score-update loop, the race and the budget."""
