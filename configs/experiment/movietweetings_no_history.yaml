# @package _global_
# Wide & Deep on MovieTweetings' user, movie, genres and release year.
defaults:
  - override /data: movietweetings
  - override /model: wide_and_deep
  - _self_

data:
  counters: none
  features:
    # Titles end in "(2013)". Cut at the bracket, the pieces that recur are mostly years.
    title: {kind: list, separator: "(", pooling: sum, min_count: 200}
# Most ids have a handful of rows. With a large eps their steps follow the size of the gradient,
# where Adagrad would give a full step to an id seen once.
optimizer: {lr: 0.35, eps: 0.001}
# That rate is for the first-order tables. The vectors overfit sooner.
tables:
  user: {optimizer: {lr: 0.03}}
  movie: {optimizer: {lr: 0.03}}
  genres: {optimizer: {lr: 0.03}}
  title: {optimizer: {lr: 0.03}}
dense_optimizer: {lr: 0.0003}
trainer: {epochs: 20, patience: 2}
