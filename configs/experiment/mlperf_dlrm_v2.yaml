# @package _global_
# The tables of the MLPerf DLRM-v2 benchmark on one machine of 8 GPUs, for `recsys plan`.
defaults:
  - override /data: described
  - override /model: dcn_v2
  - override /optimizer: adagrad
  - override /dense_optimizer: adagrad
  - _self_

embedding_dim: 128
model:
  bottom: [512, 256, 128]
  cross_layers: 3
  rank: 512
  structure: stacked
  hidden: [1024, 1024, 512, 256]
device: cuda
cluster: {world_size: 8, device_gb: 80, host_gb: 1024}
trainer: {batch_size: 65536}
data:
  numbers: 13
  tables:
    cat_0: {rows: 40000000, ids_per_bag: 3}
    cat_1: {rows: 39060, ids_per_bag: 2}
    cat_2: {rows: 17295, ids_per_bag: 1}
    cat_3: {rows: 7424, ids_per_bag: 2}
    cat_4: {rows: 20265, ids_per_bag: 6}
    cat_5: {rows: 3, ids_per_bag: 1}
    cat_6: {rows: 7122, ids_per_bag: 1}
    cat_7: {rows: 1543, ids_per_bag: 1}
    cat_8: {rows: 63, ids_per_bag: 1}
    cat_9: {rows: 40000000, ids_per_bag: 7}
    cat_10: {rows: 3067956, ids_per_bag: 3}
    cat_11: {rows: 405282, ids_per_bag: 8}
    cat_12: {rows: 10, ids_per_bag: 1}
    cat_13: {rows: 2209, ids_per_bag: 6}
    cat_14: {rows: 11938, ids_per_bag: 9}
    cat_15: {rows: 155, ids_per_bag: 5}
    cat_16: {rows: 4, ids_per_bag: 1}
    cat_17: {rows: 976, ids_per_bag: 1}
    cat_18: {rows: 14, ids_per_bag: 1}
    cat_19: {rows: 40000000, ids_per_bag: 12}
    cat_20: {rows: 40000000, ids_per_bag: 100}
    cat_21: {rows: 40000000, ids_per_bag: 27}
    cat_22: {rows: 590152, ids_per_bag: 10}
    cat_23: {rows: 12973, ids_per_bag: 3}
    cat_24: {rows: 108, ids_per_bag: 1}
    cat_25: {rows: 36, ids_per_bag: 1}
