# Weights on the device, optimizer state in memory-mapped files.
_target_: recsys.embedding.Placement
weights: device
state: disk
