cluster:
  servers: 2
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
  admission_mb: 1
  admit_after: 2
  dim: 2
  max_keys: 40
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
  push_num: 5
  strategy: sync
