"""Preparation as independent jobs, each of which leaves one file."""
