"""Rows for the user's reward, which may need none."""

from promptopt.data.generation import load_inputs as load

__all__ = ["load"]
