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
guard:
  max_auc_drop: 0.2     # a pass this far below the recent ones is rolled back and left out
cluster:
  servers: 1
  workers: 2
