"""A policy samples prompts from a frozen backbone and a trained adaptor."""
