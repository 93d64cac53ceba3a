# @package _global_
# Next-item prediction by SASRec. data.path takes another file with a line of items for each user.
defaults:
  - override /data: amazon_toys
  - override /model: sasrec
  - override /optimizer: adam
  - override /schedule: plateau
  - _self_

model: {layers: 1, dropout: 0.3, temperature: 0.1}
embedding_dim: 128
optimizer: {lr: 0.002}
schedule: {gamma: 0.5}
trainer: {batch_size: 1024, epochs: 40, patience: 3, watch: ndcg@10}
