"""A task LM behind an OpenAI-compatible server."""
