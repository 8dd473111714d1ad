"""What the commands and the Python API both do: train, resume, evaluate, predict and export."""
