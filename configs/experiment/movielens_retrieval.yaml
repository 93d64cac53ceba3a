# @package _global_
# A two-tower model on MovieLens, whose user tower reads a short and a long history.
defaults:
  - override /data: movielens_interactions
  - override /model: two_tower
  - _self_

data:
  features:
    recent: {kind: history, max_length: 10}
    history: {kind: history, max_length: 50}
model: {dropout: 0.2}
embedding_dim: 64
optimizer: {lr: 0.05}
trainer: {batch_size: 512, epochs: 8}
