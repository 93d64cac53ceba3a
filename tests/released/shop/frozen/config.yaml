format: 1
data:
  _target_: recsys.data.DataSettings
  path: log.csv
  valid_path: null
  test_path: null
  label: clicked
  label_at_least: null
  label_positive: null
  label_kind: binary
  labels: {}
  ids: []
  numbers: []
  ignore: []
  features:
    recent:
      kind: history
      column: null
      columns: []
      table: null
      min_count: null
      max_ids: null
      hash_rows: null
      separator: null
      weights: null
      max_length: 5
      pooling: null
      of: null
      positives_only: false
      transform: auto
      buckets: 32
  infer: true
  joins:
  - path: items.csv
    key: item
    side_key: null
    columns: []
  user: user
  item: item
  time: shown_at
  group: null
  weight: null
  split: random
  valid_fraction: null
  test_fraction: null
  split_seed: 0
  min_count: 2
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
  _target_: recsys.models.WideAndDeep
  hidden:
  - 8
  dropout: 0.0
  norm: none
embedding_dim: 4
optimizer:
  _target_: recsys.optim.RowwiseAdagrad
  lr: 0.1
  eps: 1.0e-08
  weight_decay: 0.0
  weight_decay_mode: l2
  max_norm: null
init: null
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
sharding: auto
backend: auto
dense_optimizer:
  _target_: torch.optim.Adam
  lr: 0.001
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
  kind: constant
  warmup_steps: 0
  every: 1000
  gamma: 0.5
  decay_steps: null
  final: 0.0
  power: 2.0
trainer:
  batch_size: 32
  epochs: null
  max_steps: 10
  eval_every: 1000
  patience: null
  clip_grad_norm: null
  precision: fp32
  log_every: 1
  profile: false
checkpoint:
  every: null
  keep: 1
seed: 0
run_dir: frozen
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
    frozen: true
  user_linear:
    optimizer:
      _target_: recsys.optim.Ftrl
      lr: 0.05
      beta: 1.0e-06
      l1: 0.0
      l2: 0.0
