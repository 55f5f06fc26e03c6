data:
  dense:
  - price
  keep:
  - row
  label:
  - name: watched
    optional: true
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
  name: model.py:Model
output: output
passes:
  days: 20240101+1
  minutes: 360
retention:
  checkpoints: 1
  dumps: 1
train:
  batch_size: 32
  loss: squared
  push_num: 5
  strategy: sync
