"""Training rows that are read once, as they come, with no preparation."""
