"""A model whose weights are in this process: loading it, reading from it and sampling from it."""
