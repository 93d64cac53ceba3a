"""Recording what a rule does to one row, and generating kernels from the record."""
