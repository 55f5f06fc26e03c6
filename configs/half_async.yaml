# Pushes of a fixed size, and a bound on how far workers drift apart.
output: ../runs/half_async
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
train:
  strategy: half_async
  merge_steps: 4        # batches whose gradients make one push
  max_staleness: 2      # pushes that a worker may be ahead of the slowest
cluster:
  workers: 2
