# @package _global_
# What `make demo` runs: the synthetic click log, with the ensemble on its tables.
defaults:
  - override /optimizer: ensemble_rowwise_adagrad
  - _self_

trainer: {epochs: 3}
