"""Rules that update the adaptor from detached rewards."""
