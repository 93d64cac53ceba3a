"""What a run stores, for whoever writes or reads it."""
