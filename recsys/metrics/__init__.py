"""Metrics that count each example once on any number of ranks, in bounded memory."""
