"""Learn a short text prompt for a frozen language model."""
