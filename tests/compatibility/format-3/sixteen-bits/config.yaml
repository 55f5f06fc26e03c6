data:
  dense:
  - price
  group: user
  keep:
  - row
  label: click
  partition_minutes: 360
  path: data/%Y%m%d/%H
  slices:
  - item
  sparse:
  - user
  - dim: 3
    name: item
    optimizer: adagrad_elementwise
  - missing: none
    name: tags
    pooling: mean
    separator: '|'
  - buckets:
    - 0.3
    - 0.6
    column: price
    name: band
  - cross:
    - band
    - item
    name: band_item
embedding:
  dim: 2
  dtype: float16
  stats:
  - 1
  - 8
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
