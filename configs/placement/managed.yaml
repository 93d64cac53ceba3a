# Weights and full-width state in unified memory.
_target_: recsys.embedding.Placement
weights: managed
state: managed
