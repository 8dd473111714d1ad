"""From the overrides that a user types to checked settings, through Hydra."""
