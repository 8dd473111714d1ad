"""Sending a run's progress to TensorBoard or Weights & Biases. Nothing here can end a run."""

from promptopt.runs.trackers.tracker import Tracker, check_tracker, open_tracker

__all__ = ["Tracker", "check_tracker", "open_tracker"]
