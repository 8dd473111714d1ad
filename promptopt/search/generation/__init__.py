"""What the search does for style transfer, generation and custom rewards."""
