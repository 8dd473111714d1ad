"""`promptopt serve`: a saved run behind HTTP."""
