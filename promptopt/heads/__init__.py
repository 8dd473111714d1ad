"""Linear heads over frozen readers, for one label a row or several."""
