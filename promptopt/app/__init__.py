"""Configs, the command line and the Python API."""
