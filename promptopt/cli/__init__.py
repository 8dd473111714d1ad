"""The command line: its grammar, and a file for each command."""
