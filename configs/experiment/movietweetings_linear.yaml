# @package _global_
# Logistic regression on MovieTweetings, with a weight for every id and zero for unknown ones.
defaults:
  - override /data: movietweetings
  - override /model: logistic_regression
  - _self_

data: {min_count: 1, counters: none}
optimizer: {lr: 0.5, eps: 0.001}
