"""The `triton` backend: table-batched GPU kernels, with each rule's update generated for them."""
