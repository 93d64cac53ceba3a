# @package _global_
# MMoE on Census-Income's two tasks: income, and never married.
defaults:
  - override /data: census_income
  - override /model: mmoe
  - _self_

trainer: {patience: 2}
