"""What our Numba kernels are built from: vectors, raw memory and threads."""
