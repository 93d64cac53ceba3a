"""Policies for a table's first weights."""
