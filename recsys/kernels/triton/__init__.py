"""The dense layers' kernels for a GPU. Only `trial` can be imported without Triton."""
