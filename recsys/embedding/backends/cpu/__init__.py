"""The `cpu` backend: our own Numba kernels."""
