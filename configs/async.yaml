# The fastest strategy, and the only one that replaces a dead worker without reloading a checkpoint.
output: ../runs/async
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
train:
  strategy: async       # servers apply each push as it arrives
cluster:
  servers: 1
  workers: 2
