"""Sweeps: many runs from one command, and the launchers that run them."""
