# @package _global_
# Wide & Deep on MovieTweetings as if live: it counts the user's earlier likes, held-out ones too.
defaults:
  - override /data: movietweetings
  - override /model: wide_and_deep
  - _self_

data:
  counters: none
  min_count: 1
  features:
    # Histories share the item's table. With one constant row in it, their sums are counts.
    movie: {hash_rows: 1, min_count: null}
    film: {column: movie}
    rated: {kind: history, pooling: sum, max_length: 200}
    liked: {kind: history, pooling: sum, max_length: 200, positives_only: true}
optimizer: {lr: 0.35, eps: 0.001}
# The ids learn first-order weights only, so that the MLP reads nothing but the two counts.
tables:
  movie: {frozen: true, dim: 1, init: {_name_: constant, value: 0.2}}
  movie_linear: {frozen: true}
  user: {frozen: true, dim: 1, init: constant}
  film: {frozen: true, dim: 1, init: constant}
  genres: {frozen: true, dim: 1, init: constant}
  user_linear: {optimizer: {lr: 0.15}}
dense_optimizer: {lr: 0.003}
trainer: {epochs: 12, patience: 2}
