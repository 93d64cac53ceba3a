# As `managed`, with the busiest rows of the weights cached on the GPU.
_target_: recsys.embedding.Placement
weights: managed_cached
state: managed
