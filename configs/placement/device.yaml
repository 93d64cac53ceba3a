# Everything in the memory of the device that computes.
_target_: recsys.embedding.Placement
weights: device
state: device
