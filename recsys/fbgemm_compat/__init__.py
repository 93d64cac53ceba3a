"""Running TorchRec where FBGEMM's compiled library can't be loaded, or has no CUDA kernels.

TorchRec imports FBGEMM's Python files, and calls a few small operators of its library. Where those
are missing, `operators` supplies them.
"""
