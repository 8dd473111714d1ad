"""Reading files and hub sets, and making splits."""
