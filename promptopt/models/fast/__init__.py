"""promptopt's own forward pass, which skips the work that no answer depends on."""
