"""Reading files and hub sets, making splits, and templates."""
