"""From files to chunks of raw cells."""
