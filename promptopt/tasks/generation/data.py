"""Inputs with their reference outputs."""

from promptopt.data.generation import load_inputs as load

__all__ = ["load"]
