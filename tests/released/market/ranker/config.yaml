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
      width: null
    words:
      kind: text
      column: query
      columns: []
      table: null
      min_count: null
      max_ids: null
      hash_rows: null
      separator: null
      weights: null
      max_length: null
      pooling: null
      of: null
      positives_only: false
      transform: auto
      buckets: 32
      width: null
    look:
      kind: vector
      column: look
      columns: []
      table: null
      min_count: null
      max_ids: null
      hash_rows: null
      separator: null
      weights: null
      max_length: null
      pooling: null
      of: null
      positives_only: false
      transform: auto
      buckets: 32
      width: null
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
  padding: null
  missing:
  - NA
  - N/A
  - n/a
  - "#N/A"
  - "<NA>"
  - NaN
  - nan
  - NaT
  - 'null'
  - 'NULL'
  - None
  - "?"
  - "\\N"
  skip_malformed: false
  format: null
  sequence: null
  negatives: 0
  negatives_kept: 1.0
  vocabulary: null
  stream: false
  follow: false
  shuffle_rows: null
prepare:
  engine: local
  workers: null
  address: null
model:
  _target_: recsys.models.DIN
  attention:
  - 4
  hidden:
  - 8
  activation: dice
  dropout: 0.0
  norm: none
embedding_dim: 4
optimizer:
  _target_: recsys.optim.EnsembleRowwiseAdagrad
  lr: 0.1
  eps: 1.0e-08
  weight_decay: 0.0
  weight_decay_mode: l2
  max_norm: null
  step_mode: ema
  step_ema: 3
  step_swap: 3
  step_start: 0
  step_ema_coef: null
  ema_reset: warmup
  ema_init: weights
  reach: touched
decay_rows: null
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
dense_init: default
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
  patience: 1
loss: null
metrics: {}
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
  micro_batches: 1
  watch: null
  min_gain: 0.0
  allow_lr_change: false
  progressive_rows: 100000
checkpoint:
  every: null
  keep: 1
  buffer_gb: null
export:
  every: null
  path: null
  full_every: 100
tracking: null
seed: 0
run_dir: ranker
init_from: null
drop_ids_after: null
device: cpu
comm_dtype: fp32
hang_seconds: 300.0
cluster:
  world_size: null
  ranks_per_node: null
  device_gb: null
  host_gb: null
  disk_gb: null
tables:
  item:
    sharding: row_wise
