"""Proposing a small vocabulary, so that the policy starts among a hundred words rather than fifty thousand."""
