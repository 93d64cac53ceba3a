# Everything in RAM.
_target_: recsys.embedding.Placement
weights: host
state: host
