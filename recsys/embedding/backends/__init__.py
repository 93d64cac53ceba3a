"""Ways to look rows up and update them, behind one interface."""
