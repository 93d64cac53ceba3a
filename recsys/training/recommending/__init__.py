"""Fitting a recommender: its retrievers' settings, its ranker, and which stages stay."""
