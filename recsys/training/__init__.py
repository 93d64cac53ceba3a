"""The loop, one step, stopping, objectives, metrics and what a run prints."""
