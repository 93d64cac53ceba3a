"""What a feature makes of its columns. Each module here holds a kind, and is found by itself."""
