"""Policies for a table's initial weights."""
