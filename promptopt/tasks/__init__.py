"""What a prompt is for: rewards and metrics."""
