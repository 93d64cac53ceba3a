# @package _global_
# For any log of users and their items: a two-tower model with extra negatives drawn from the catalog.
defaults:
  - override /model: two_tower
  - override /optimizer: adam
  - override /schedule: plateau
  - _self_

model: {output_dim: 128, negatives: 512, temperature: 0.15, dropout: 0.5}
embedding_dim: 128
optimizer: {lr: 0.005}
schedule: {gamma: 0.5, patience: 2}
trainer: {epochs: 60, patience: 5}
