data:
  dense:
  - price
  keep:
  - row
  label:
  - click
  - buy
  partition_minutes: 360
  path: data/%Y%m%d/%H
  sparse:
  - user
  - item
  - name: tags
    separator: '|'
    sequence: 2
embedding:
  dim: 2
guard:
  action: rollback
  lr_factor: 0.5
  min_rows: 50
  rate_band:
  - 0.1
  - 5
  warmup_passes: 1
holdout:
  keep_best: true
  path: data/20240101/18
model:
  args:
    head:
    - 4
    hidden:
    - 4
  name: shared_bottom
output: output
passes:
  checkpoint_steps: 1
  days: 20240101+1
  minutes: 360
retention:
  checkpoints: 1
  dumps: 1
train:
  batch_size: 32
  push_num: 5
  strategy: sync
