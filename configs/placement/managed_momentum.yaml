# Full-width state in unified memory, the rest on the GPU: FBGEMM's uvm_non_rowwise_momentum.
_target_: recsys.embedding.Placement
weights: device
state: managed
