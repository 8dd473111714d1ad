"""Frozen models that take text and return numbers."""
