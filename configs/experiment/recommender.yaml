# @package _global_
# For any log of users and their items: several retrievers, and a ranker of their candidates.
defaults:
  - override /model: sasrec
  - override /optimizer: adam
  - override /schedule: plateau
  - _self_

model: {layers: 1, dropout: 0.3, temperature: 0.1}
embedding_dim: 128
optimizer: {lr: 0.003}
schedule: {gamma: 0.5}
trainer: {epochs: 30, patience: 3}
recommender:
  model_without_times: {output_dim: 128, negatives: 512, temperature: 0.15, dropout: 0.5, top_k: [10]}
