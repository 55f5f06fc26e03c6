data:
  dense:
  - price
  keep:
  - row
  label: click
  partition_minutes: 360
  path: data/%Y%m%d/%H
  sparse:
  - user
  - item
  - name: tags
    separator: '|'
embedding:
  dim: 2
model:
  args:
    hidden:
    - 4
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
  phases:
  - freeze:
    - user
    name: join
  - dense_lr: 0
    name: update
  push_num: 5
  strategy: sync
