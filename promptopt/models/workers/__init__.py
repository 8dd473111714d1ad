"""A local task LM, spread over Ray actors."""
