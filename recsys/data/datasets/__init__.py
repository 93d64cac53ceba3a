"""Named public sets, and the synthetic log."""
