"""What the search does for classification alone."""
