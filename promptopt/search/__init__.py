"""The search: the proposal, the loop that samples, scores and updates, selection, and the budget."""
