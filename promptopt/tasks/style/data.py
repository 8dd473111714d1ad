"""Texts to rewrite, and labelled examples for the style judge."""

from promptopt.data.generation import load_inputs as load

__all__ = ["load"]
