"""Tables that map raw ids to their rows while they train."""
