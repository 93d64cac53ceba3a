"""Checkpoints: their format, their tensors' way to disk and back, and which of them to keep."""
