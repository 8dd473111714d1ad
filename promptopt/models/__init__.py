"""Task LMs: frozen models that take text and return numbers."""
