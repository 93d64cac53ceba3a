# @package _global_
# For any labelled log of up to a few million rows: FinalNet, with an L2 penalty on whole tables.
defaults:
  - override /model: final_net
  - override /optimizer: rowwise_rmsprop
  - override /schedule: plateau
  - _self_

model: {first: [192, 192], second: [192], dropout: 0.1}
embedding_dim: 16
init: {_name_: normal, std: 0.0001}
dense_init: xavier_normal
optimizer: {lr: 0.002, beta: 0.997, weight_decay: 0.12}
# The more rows there are, the less of a penalty they need.
decay_rows: 100000
# Validation AUC is noisy at the full rate, and much of the gain comes just after the cut.
schedule: {patience: 2}
trainer: {batch_size: 2048, epochs: 100, min_gain: 0.0002}
