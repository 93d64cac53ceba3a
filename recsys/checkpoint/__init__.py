"""Checkpoints: their format, and their tensors' way to disk and back."""
