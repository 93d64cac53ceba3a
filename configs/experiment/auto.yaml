# @package _global_
# For any labelled log: recipes race on validation, and the winner is trained as an ensemble.
defaults:
  - override /model: mlp_ensemble
  - _self_

model: {members: 4, hidden: [192]}
embedding_dim: 64
init: {_name_: normal, std: 0.0001}
trainer: {average: true, epochs: 40, patience: 3, min_gain: 0.0001}
race:
  recipes:
    # With a large eps, an id's first steps follow the size of its gradient.
    no_penalty: [optimizer.lr=0.3, optimizer.eps=0.001]
    strong_penalty: [optimizer=rowwise_rmsprop, optimizer.weight_decay=0.1, decay_rows=100000,
      model.norm=batch, model.number_scale=0.1]
    weak_penalty: [optimizer=rowwise_rmsprop, optimizer.weight_decay=0.02, decay_rows=100000,
      model.norm=batch, model.number_scale=0.1]
