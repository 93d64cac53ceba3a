"""Batches of a prepared data set, as a function of the seed and the step."""
