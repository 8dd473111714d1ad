"""Style transfer: its reward, and the models that judge it."""
