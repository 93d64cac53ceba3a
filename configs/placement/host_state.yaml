# Weights on the device, optimizer state in RAM.
_target_: recsys.embedding.Placement
weights: device
state: host
