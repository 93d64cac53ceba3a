"""A pretend CUDA device, which runs the CUDA paths on the CPU build of torch.

`cuda` tensors live in host memory, CPU kernels do the work, gloo stands in for NCCL and Triton
interprets. Like CUDA, it raises on mixed devices, on `.numpy()` and on CPU tensors in an NCCL
group. It reports each wait of the host for the device: `.item()`, a blocking copy in either
direction, a result whose size depends on the data (`unique`, `nonzero`, a boolean mask), and an
event that no earlier wait has passed. Those rules are in `shim.cpp`; no GPU has confirmed them.

It can't show speed, memory use, races between streams, NCCL's behaviour, missing CUDA kernels, or
what real kernels compute and wait for. Unified memory raises, as do the rules that FBGEMM has only
on CUDA. Any operator may read a 0-d CPU tensor; CUDA is stricter.
"""
