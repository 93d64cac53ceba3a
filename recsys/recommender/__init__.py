"""Retrievers that count or solve, and a ranker of their candidates. It needs no torch."""
