# Every key is in docs/configuration.md. Those not set here or in an option have their defaults.
defaults:
  - data: synthetic
  - model: dcn_v2
  - optimizer: rowwise_adagrad
  - dense_optimizer: adam
  - schedule: constant
  - _self_
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

embedding_dim: 16
sharding: auto
backend: auto
seed: 0
