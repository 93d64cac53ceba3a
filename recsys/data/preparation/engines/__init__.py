"""Where the jobs of preparation run. None of this changes a result."""
