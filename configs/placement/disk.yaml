# Everything in memory-mapped files.
_target_: recsys.embedding.Placement
weights: disk
state: disk
