format: 1
data:
  _target_: recsys.data.DataSettings
  path: log.csv
  valid_path: null
  test_path: null
  label: 'y'
  label_at_least: null
  label_positive: null
  label_kind: binary
  labels: {}
  ids:
  - user
  - item
  numbers:
  - x
  ignore: []
  features: {}
  infer: true
  joins: []
  user: null
  item: null
  time: null
  group: null
  weight: null
  split: random
  valid_fraction: null
  test_fraction: null
  split_seed: 0
  min_count: 1
  max_ids: null
  unknown_rate: 0.002
  columns: []
  header: null
  delimiter: null
  encoding: null
  decimal: null
  time_format: null
  missing:
  - NA
  - N/A
  - n/a
  - '#N/A'
  - <NA>
  - 'NaN'
  - 'nan'
  - NaT
  - 'null'
  - 'NULL'
  - None
  - '?'
  - \N
  skip_malformed: false
model:
  _target_: recsys.models.DCNv2
  cross_layers: 1
  rank: null
  structure: parallel
  hidden:
  - 4
  bottom: []
  dropout: 0.2
  norm: batch
embedding_dim: 4
optimizer:
  _target_: recsys.optim.Adam
  lr: 0.05
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
init:
  _target_: recsys.embedding.Normal
  mean: 0.0
  std: 0.1
placement:
  weights: device
  state: device
  states: {}
  cache_fraction: 0.2
  directory: null
dtype:
  weights: fp32
  state: fp32
  states: {}
sharding: row_wise
backend: auto
dense_optimizer:
  _target_: torch.optim.Adam
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0
  amsgrad: false
  foreach: null
  maximize: false
  capturable: false
  differentiable: false
  fused: true
  decoupled_weight_decay: false
schedule:
  _target_: recsys.optim.Schedule
  kind: cosine
  warmup_steps: 0
  every: 1000
  gamma: 0.5
  decay_steps: null
  final: 0.0
  power: 2.0
trainer:
  batch_size: 16
  epochs: null
  max_steps: 12
  eval_every: 100
  patience: null
  clip_grad_norm: null
  precision: fp32
  log_every: 4
  profile: false
checkpoint:
  every: null
  keep: 3
seed: 0
run_dir: run
init_from: null
drop_ids_after: null
device: cpu
comm_dtype: fp32
cluster:
  world_size: null
  ranks_per_node: null
  device_gb: null
  host_gb: null
  disk_gb: null
tables:
  item:
    optimizer:
      _target_: recsys.optim.EnsembleRowwiseAdagrad
      lr: 0.1
      eps: 1.0e-08
      weight_decay: 0.0
      weight_decay_mode: l2
      max_norm: null
      step_mode: nesterov
      step_ema: 2
      step_swap: 2
      step_start: 0
      step_ema_coef: null
      ema_reset: warmup
      ema_init: weights
